"""A gate for each channel. Its bits are held to kimi_linear's in test_recorded.py."""

import mpmath
import numpy as np
import pytest
import torch

import lastbit as lb
from lastbit import cases
from lastbit._ops.gdn.spec import eager_decode, eager_prefill


def make(device="cpu", **keywords):
    defaults = {"tokens": 70, "with_state": True, "dtype": "float32", "channel_gates": True}
    case = cases.gated_delta_rule(**defaults | keywords)
    return cases.to_torch(case, device) | {"output_final_state": True}


def test_the_oracle_follows_the_definition():
    case = make(tokens=4, heads=1, key_size=3, value_size=2, decay=0.5, l2norm=False)
    q, k, v, g, beta = (case[name][0, :, 0].tolist() for name in ("q", "k", "v", "g", "beta"))
    with mpmath.workprec(300):
        state = mpmath.matrix(case["initial_state"][0, 0].tolist())
        outputs = []
        for t in range(4):
            state = mpmath.diag([mpmath.exp(x) for x in g[t]]) * state
            key = mpmath.matrix(k[t])
            state += key * (beta[t] * (mpmath.matrix(v[t]) - state.T * key)).T
            outputs.append([float(x) for x in state.T * mpmath.matrix(q[t]) / mpmath.sqrt(3)])
        true = np.array(outputs), np.array(state.tolist(), dtype=float)
    out, final = lb.oracle.gated_delta_rule(**case, precision=256, dtype="float64")
    lb.assert_bit_equal((out[0, :, 0], final[0, 0]), true)


@pytest.mark.filterwarnings("ignore::lastbit.ParityWarning")
@pytest.mark.parametrize(
    ("rule", "eager"),
    [(lb.chunk_gated_delta_rule, eager_prefill), (lb.recurrent_gated_delta_rule, eager_decode)],
)
@pytest.mark.parametrize("sizes", [(64, 96), (1, 5), (33, 7)])
def test_twin_oracle_and_hf_agree_to_fp32_accuracy(rule, eager, sizes):
    pytest.importorskip("transformers.models.kimi_linear")
    case = make(key_size=sizes[0], value_size=sizes[1], heads=4, key_heads=2, decay=0.1)
    true = lb.oracle.gated_delta_rule(**case)
    for results in (rule(**case), eager(**case)):
        assert all(
            lb.compare(*pair).rel_l2_error < 3e-6 for pair in zip(results, true, strict=True)
        )


@pytest.mark.parametrize(
    "plan",
    [
        {"operands": "bfloat16"},
        {"accumulate": "float16"},
        {"operands": "tf32", "product": "tensor_core"},
    ],
    ids=str,
)
def test_a_plan_narrows_l_and_the_scores_too(plan):
    """With no decay, every product has the same operands under both kinds of gate."""
    case = make(tokens=20, heads=1, key_size=32, l2norm=False, decay=0)
    by_head = case | {"g": case["g"][..., 0]}
    lb.assert_bit_equal(
        *(
            lb.simulate.gated_delta_rule(**x, **plan, inverse_method="doubling")
            for x in (case, by_head)
        )
    )


def test_a_servers_inputs_may_have_one_axis_less(device):
    case = make(device, batch=3, tokens=1)
    flat = {name: case[name][:, 0] for name in ("q", "k", "v", "g", "beta")}
    out, state = lb.gated_delta_rule(**case | flat)
    lb.assert_bit_equal((out[:, None], state), lb.recurrent_gated_delta_rule(**case))


@pytest.mark.gpu
def test_the_chunked_rule_is_refused_on_a_gpu():
    with pytest.raises(ValueError, match="the chunked rule has no GPU kernel"):
        lb.chunk_gated_delta_rule(**make("cuda"))


def test_what_takes_no_channel_gates_says_so():
    case = make(tokens=3)
    with pytest.raises(ValueError, match=r"g: got shape \[1, 3, 2, 1\], wanted \[1, 3, 2, 128\]"):
        lb.recurrent_gated_delta_rule(**case | {"g": case["g"][..., :1]})
    with pytest.raises(ValueError, match=r"profile: got hf-4\.57-hopper"):
        lb.recurrent_gated_delta_rule(**case, profile="hf-4.57-hopper")
    del case["output_final_state"]
    with pytest.raises(ValueError, match="gradients and stages take no gate for each channel"):
        lb.oracle.gated_delta_rule_backward(**case, grad_out=torch.ones_like(case["v"]))
