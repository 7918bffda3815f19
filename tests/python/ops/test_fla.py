"""The profile fla-0.6-hopper. test_recorded.py holds it to real FLA's bits."""

from fractions import Fraction

import numpy as np
import pytest
import torch

import lastbit as lb

FLA = "fla-0.6-hopper"
RULES = [lb.chunk_gated_delta_rule, lb.recurrent_gated_delta_rule]
PER_TOKEN = ("q", "k", "v", "g", "beta")


def case(device="cpu", **changes):
    usual = {"tokens": 70, "heads": 4, "key_heads": 2, "key_size": 64, "with_state": True}
    inputs = lb.cases.to_torch(lb.cases.gated_delta_rule(**usual | changes), device)
    return inputs | {"output_final_state": True}


@pytest.mark.parametrize("rule", RULES)
def test_a_packed_sequence_has_the_bits_that_it_has_alone(rule, device):
    offsets = [0, 1, 1, 66, 140]
    inputs = case(device, tokens=140)
    states = case(device, batch=4)["initial_state"]
    out, final = rule(**inputs | {"initial_state": states}, cu_seqlens=offsets, profile=FLA)
    for n in range(4):
        own = slice(offsets[n], offsets[n + 1])
        alone = {name: inputs[name][:, own] for name in PER_TOKEN}
        expected = rule(**inputs | alone | {"initial_state": states[n : n + 1]}, profile=FLA)
        lb.assert_bit_equal([out[:, own], final[n : n + 1]], expected)


@pytest.mark.parametrize(("size", "heads"), [(64, 4), (128, 4), (64, 72)])
@pytest.mark.parametrize("rule", RULES)
def test_strides_change_no_bit(rule, size, heads, device):
    inputs = case(device, key_size=size, heads=heads)
    turned = {
        name: inputs[name].transpose(1, -1).contiguous().transpose(1, -1)
        for name in (*PER_TOKEN, "initial_state")
    }
    lb.assert_bit_equal(rule(**inputs | turned, profile=FLA), rule(**inputs, profile=FLA))


@pytest.mark.parametrize("heads", [4, 24])
@pytest.mark.parametrize("rule", RULES)
def test_a_pool_is_updated_in_place(rule, heads, device):
    inputs = case(device, batch=3, tokens=5, heads=heads)
    out, final = rule(**inputs, profile=FLA)
    pool = torch.ones(4, *final.shape[1:], device=device)
    pool[[3, 0]] = inputs["initial_state"][[0, 2]]
    in_pool = {"initial_state": pool, "state_indices": [3, -1, 0], "inplace_state": True}
    pooled, _ = rule(**inputs | in_pool, profile=FLA)
    lb.assert_bit_equal([pooled[[0, 2]], pool[[3, 0]]], [out[[0, 2]], final[[0, 2]]])
    assert not pooled[1].any()
    assert (pool[1:3] == 1).all()


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_token_by_token_has_the_bits_of_one_call(dtype, size, device):
    inputs = case(device, batch=2, tokens=3, key_size=size, dtype=dtype)
    outs, state = [], inputs["initial_state"]
    for t in range(3):
        token = {name: inputs[name][:, t : t + 1] for name in PER_TOKEN} | {"initial_state": state}
        out, state = lb.recurrent_gated_delta_rule(**inputs | token, profile=FLA)
        outs.append(out)
    expected = lb.recurrent_gated_delta_rule(**inputs, profile=FLA)
    lb.assert_bit_equal([torch.cat(outs, 1), state], expected)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("final_state", [False, True])
def test_without_a_final_state_every_fourth_column_rounds_its_first_product(
    final_state, size, device
):
    """Rows 0 and 8 begin one chain, and their products cancel but for one rounding error."""
    key, element = 1 + 2**-7, 1 + 2**-23
    error = float(Fraction(key) * Fraction(element) - Fraction(float(np.float32(key * element))))
    q, k, v = torch.zeros(3, 1, 1, 1, size, dtype=torch.bfloat16, device=device)
    state = torch.zeros(1, 1, size, size, device=device)
    k[..., [0, 8]], state[..., 0, :], state[..., 8, :] = key, element, -element
    q[..., 1] = k[..., 1] = 1  # so that the output is the delta
    beta = torch.ones(1, 1, 1, device=device)
    options = {"scale": 1.0, "output_final_state": final_state, "profile": FLA}
    out, _ = lb.recurrent_gated_delta_rule(q, k, v, 0 * beta, beta, initial_state=state, **options)
    assert error
    assert out.flatten().tolist() == [-error, -error, -error, -error if final_state else error] * (
        size // 4
    )


@pytest.mark.parametrize("name", [*PER_TOKEN, "initial_state"])
@pytest.mark.parametrize("rule", RULES)
def test_a_nan_never_vanishes(rule, name, device):
    inputs = case(device)
    inputs[name][0, 3] = torch.nan
    assert rule(**inputs, profile=FLA)[0].isnan().any()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"dtype": "float32"}, "all BF16 or all FP16"),
        ({"value_size": 128}, "K = V = 64"),
        ({"key_size": 96}, "K = V = 64"),
        ({"beta_dtype": "float16"}, "beta in FP32"),
    ],
)
def test_outside_the_envelope_it_warns_and_is_invariant_1(changes, reason, device):
    inputs = case(device, **changes)
    with pytest.warns(lb.ParityWarning, match=reason):
        results = lb.chunk_gated_delta_rule(**inputs, profile=FLA)
    lb.assert_bit_equal(results, lb.chunk_gated_delta_rule(**inputs, profile="invariant-1"))


def test_a_gradient_is_refused():
    inputs = case()
    inputs["v"].requires_grad_()
    with pytest.raises((RuntimeError, ValueError), match="gradient"):
        lb.chunk_gated_delta_rule(**inputs, profile=FLA)


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("tokens", "heads", "size", "dtype"),
    [
        (8300, 36, 128, "bfloat16"),  # two kernels, in segments that reuse their scratch memory
        (300, 96, 128, "bfloat16"),  # the fused kernel, here and below
        (330, 96, 128, "float16"),
        (330, 96, 64, "bfloat16"),
    ],
)
def test_each_form_of_the_kernels_has_the_twins_bits(tokens, heads, size, dtype, packed):
    shape = {"tokens": tokens, "heads": heads, "key_heads": heads, "key_size": size}
    inputs = case("cuda", **shape, dtype=dtype, with_state=False)
    inputs["cu_seqlens"] = [0, 70, 70, 71, tokens] if packed else None
    out, final = lb.chunk_gated_delta_rule(**inputs, profile=FLA)
    two_heads = inputs | {name: inputs[name][:, :, -2:].cpu() for name in PER_TOKEN}
    expected = lb.chunk_gated_delta_rule(**two_heads, profile=FLA)
    lb.assert_bit_equal([out[:, :, -2:].cpu(), final[:, -2:].cpu()], expected)


@pytest.mark.parametrize("size", [1, 20, 48])
def test_solve_tril_warns_at_a_size_that_fla_lacks_and_is_accurate(size, device):
    l = lb.cases.to_torch(lb.cases.tri_inverse(count=3, size=size), device)["l"]
    with pytest.warns(lb.ParityWarning, match="16, 32 and 64"):
        inverse = lb.tri_inverse(l + torch.ones_like(l).triu(), method="fla")
    np.testing.assert_allclose(inverse.cpu(), lb.oracle.tri_inverse(l.cpu()), atol=1e-6)


def test_solve_tril_refuses_a_larger_matrix():
    with pytest.raises(ValueError, match="64"):
        lb.tri_inverse(np.zeros((65, 65), np.float32), method="fla")


def test_a_plan_with_a_tensor_core_cuts_its_sums_toward_zero():
    """q . k is 1 + 1.5 ULP, which an FMA rounds up to even."""
    q, k = np.zeros((2, 1, 1, 1, 16), np.float32)
    q[..., :2], k[..., :2] = (1, 1.5 * 2**-12), (1, 2**-11)
    ones = np.ones((1, 1, 1), np.float32)
    arrays = (q, k, ones[..., None], 0 * ones, ones)

    def score(product):
        plan = {"scale": 1.0, "operands": "bfloat16", "product": product}
        return lb.simulate.gated_delta_rule_stages(*arrays, **plan)["scores"][0, 0, 0, 0]

    assert (score("fma_chain"), score("tensor_core")) == (1 + 2**-22, 1 + 2**-23)


@pytest.mark.parametrize("plan", [{}, {"operands": "tf32", "accumulate": "float16"}])
def test_a_tensor_core_needs_narrow_operands_and_a_wide_sum(plan):
    with pytest.raises(ValueError, match="for a tensor core"):
        lb.simulate.gated_delta_rule(**case(), product="tensor_core", **plan)


def test_simulate_gives_the_profiles_bits_but_takes_no_plan_for_it():
    inputs = case() | {"profile": FLA}
    lb.assert_bit_equal(lb.simulate.gated_delta_rule(**inputs), lb.chunk_gated_delta_rule(**inputs))
    with pytest.raises(ValueError, match="pipeline of its own"):
        lb.simulate.gated_delta_rule(**inputs, state="bfloat16")


@pytest.mark.filterwarnings("ignore::lastbit.ParityWarning")
@pytest.mark.parametrize(("profile", "passes"), [(FLA, True), ("hf-5.17-hopper", False)])
def test_the_checker_holds_a_kernel_to_these_bits(profile, passes):
    def kernel(q, k, v, **options):
        return lb.chunk_gated_delta_rule(q, k, v, **options, profile=profile)

    options = {"dtypes": "bfloat16", "sizes": [(64, 64)], "save_to": False, "progress": False}
    verdict = lb.check("gated_delta_rule", kernel, exact=f"{FLA}/chunked", quick=True, **options)
    assert (verdict.ok, f"{FLA}/chunked" in verdict.recipes) == (passes, passes)
