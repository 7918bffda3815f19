"""The norms' features. Their bits are held to eager's in test_recorded.py."""

import numpy as np
import pytest
import torch

import lastbit as lb
from exact import mp, rounded, wide
from lastbit import cases
from lastbit._ops.norm.spec import eager_gated_norm, eager_norm_rope

QWEN3 = {"one_plus_weight": False, "rounding": "step"}
KDA = {"activation": "sigmoid", "rounding": "wide"}


def gated(device="cpu", **keywords):
    return cases.to_torch(cases.gated_rms_norm(**{"batch": 2, "tokens": 5} | keywords), device)


def roped(device="cpu", **keywords):
    sizes = {"batch": 2, "tokens": 5, "key_heads": 2, "head_size": 128, "rotary_size": 32}
    return cases.to_torch(cases.norm_rope(**sizes | keywords), device)


def exact_norm(x, eps):
    x = wide(x)
    mean = (x * x).sum(-1, keepdims=True) / x.shape[-1]
    return x / np.frompyfunc(mp.sqrt, 1, 1)(mean + eps)


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_the_gated_oracle_is_correctly_rounded(activation):
    case = cases.gated_rms_norm(tokens=2, heads=2, head_size=6, magnitude=1e-3)
    gate = wide(case["gate"])
    factor = (gate if activation == "silu" else 1) / (1 + np.frompyfunc(mp.exp, 1, 1)(-gate))
    true = wide(case["weight"]) * exact_norm(case["x"], 1e-5) * factor
    got = lb.oracle.gated_rms_norm(**case, eps=1e-5, activation=activation, precision=113)
    lb.assert_bit_equal(got, rounded(true))


@pytest.mark.parametrize("one_plus", [True, False])
def test_the_oracle_with_rope_is_correctly_rounded(one_plus):
    case = cases.norm_rope(
        tokens=3, heads=2, key_heads=1, head_size=6, rotary_size=4, angles="lanes"
    )
    got, error = lb.oracle.norm_rope(
        **case, one_plus_weight=one_plus, precision=113, estimate_error=True
    )
    cos, sin = wide(case["cos"])[:, None], wide(case["sin"])[:, None]
    for name, result in zip("qk", got, strict=True):
        y = (int(one_plus) + wide(case[f"{name}_weight"])) * exact_norm(case[name], 1e-6)
        y[..., :4] = y[..., :4] * cos + np.concatenate((-y[..., 2:4], y[..., :2]), -1) * sin
        lb.assert_bit_equal(result, rounded(y))
    assert all(0 < each.max() < 1e-32 for each in error)


def gradients(function, case, **options):
    names = [name for name in case if name not in ("cos", "sin", "unsqueeze_dim")]
    leaves = {name: case[name].clone().requires_grad_() for name in names}
    results = function(**case | leaves, **options)
    results = results if isinstance(results, tuple) else (results,)
    upstream = [torch.from_numpy(cases.random(y.shape)).to(y) for y in results]
    return torch.autograd.grad(results, list(leaves.values()), upstream)


@pytest.mark.parametrize(
    ("ours", "eager", "make", "options"),
    [
        (lb.gated_rms_norm, eager_gated_norm, gated, {}),
        (lb.gated_rms_norm, eager_gated_norm, gated, KDA),
        (lb.norm_rope, eager_norm_rope, roped, {}),
        (lb.norm_rope, eager_norm_rope, roped, QWEN3),
    ],
)
def test_gradients_are_eagers_with_and_without_the_compiler(ours, eager, make, options, device):
    if options is KDA:
        pytest.importorskip("transformers.models.kimi_linear")
    case = make(device)
    expected = gradients(eager, case, **options)
    lb.assert_bit_equal(gradients(ours, case, **options), expected)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    lb.assert_bit_equal(compiled(**case, **options), ours(**case, **options))
    lb.assert_bit_equal(gradients(compiled, case, **options), expected)


def test_under_invariant_1_a_row_has_the_same_bits_alone(device):
    case = gated(device, tokens=40, head_size=256, dtype="float32")

    def one_by_one(**options):
        rows = zip(case["x"].flatten(0, 1), case["gate"].flatten(0, 1), strict=True)
        results = [lb.gated_rms_norm(*row, case["weight"], **options) for row in rows]
        return torch.stack(results).view_as(case["x"])

    lb.assert_bit_equal(one_by_one(profile="invariant-1"), lb.gated_rms_norm(**case))
    assert not torch.equal(one_by_one(), lb.gated_rms_norm(**case))


def test_strides_and_a_missing_k_change_no_bit(device):
    case = roped(device, head_size=256)
    q, k = lb.norm_rope(**case)
    padded = torch.nn.functional.pad(case["q"], (1, 0))[..., 1:]  # no longer aligned
    lb.assert_bit_equal(lb.norm_rope(**case | {"q": padded}), (q, k))
    alone = lb.norm_rope(**case | {"k": None, "k_weight": None})
    assert alone[1] is None
    lb.assert_bit_equal(alone[0], q)
    by_token = {name: case[name].transpose(1, 2) for name in "qk"} | {"unsqueeze_dim": 2}
    lb.assert_bit_equal(lb.norm_rope(**case | by_token)[1].transpose(1, 2), k)


def test_outside_the_envelope_it_warns_and_is_accurate(device):
    case = gated(device, head_size=1000, dtype="float32")
    with pytest.warns(lb.ParityWarning, match="up to 256"):
        result = lb.gated_rms_norm(**case)
    assert lb.compare(result, lb.oracle.gated_rms_norm(**case)).rel_l2_error < 3e-7
    case = gated(device)
    with pytest.warns(lb.ParityWarning, match="not innermost"):
        lb.gated_rms_norm(**case | {"x": case["x"].mT.contiguous().mT})


@pytest.mark.parametrize(
    ("make", "change", "error", "message"),
    [
        (gated, lambda c: {"gate": c["gate"][0]}, ValueError, "gate: got shape"),
        (gated, lambda c: {"weight": c["weight"][:3]}, ValueError, r"weight: .* wanted \[128\]"),
        (gated, lambda c: {"x": c["x"][None]}, ValueError, "x: .* wanted 1 to 4 axes"),
        (gated, lambda c: {"eps": -1.0}, ValueError, "eps: got -1"),
        (gated, lambda c: {"activation": "gelu"}, ValueError, "activation: got 'gelu'"),
        (roped, lambda c: {"k": None}, ValueError, "k_weight: got an array, wanted none"),
        (roped, lambda c: {"k_weight": None}, ValueError, "k_weight: got nothing"),
        (roped, lambda c: {"k": c["k"].float()}, TypeError, "k: got float32, wanted bfloat16"),
        (roped, lambda c: QWEN3 | {"q_weight": c["q_weight"].float()}, TypeError, "q_weight: "),
        (roped, lambda c: {"cos": c["cos"].requires_grad_()}, NotImplementedError, "cos: "),
    ],
)
def test_bad_input_is_named(make, change, error, message):
    case = make()
    with pytest.raises(error, match=message):
        (lb.gated_rms_norm if make is gated else lb.norm_rope)(**case | change(case))


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_kernel_has_eagers_bits_for_every_gate(dtype, activation):
    """Each gate meets many values of x, so that a slip in its last FP32 bit can show."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16, device="cuda").view(dtype)
    gate = every.view(-1, 128).expand(256, -1, -1)
    generator = torch.Generator("cuda").manual_seed(0)
    x = torch.randn(gate.shape, generator=generator, dtype=dtype, device="cuda")
    case = {"x": x, "gate": gate, "weight": x[0, 0], "activation": activation}
    lb.assert_bit_equal(lb.gated_rms_norm(**case), eager_gated_norm(**case))
