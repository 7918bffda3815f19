"""The gates' features. Their bits are held to eager's in test_recorded.py."""

import importlib

import numpy as np
import pytest
import torch

import lastbit as lb
import small_models
from exact import mp, rounded, wide
from lastbit import cases
from lastbit._ops.gates.spec import eager_gates

FORMS = [
    ({}, {}),
    ({"parameter_dtype": "float32"}, {"beta_factor": 2.0}),
    ({"channels": 3}, {"softplus": "log"}),
    ({"channels": 3}, {"lower_bound": -5.0}),
]


def make(device="cpu", **keywords):
    return cases.to_torch(cases.gdn_gates(**{"batch": 2, "tokens": 5} | keywords), device)


def with_gradients(function, case, **options):
    leaves = {name: x.clone().requires_grad_() for name, x in case.items()}
    results = function(**leaves, **options)
    return torch.autograd.grad(
        results, list(leaves.values()), [y.detach() * 0 + 0.3 for y in results]
    )


@pytest.mark.parametrize(("sizes", "options"), FORMS)
def test_the_oracle_is_correctly_rounded_far_into_both_tails(sizes, options):
    case = cases.gdn_gates(tokens=6, magnitude=60, **sizes)
    a, b, a_log, dt_bias = map(wide, case.values())
    exp = np.frompyfunc(mp.exp, 1, 1)
    x = a + dt_bias.reshape(a.shape[2:])
    rate = exp(a_log).reshape(-1, *[1] * (a.ndim - 3))
    if "lower_bound" in options:
        g = options["lower_bound"] / (1 + exp(-rate * x))
    else:
        g = -rate * np.frompyfunc(mp.log1p, 1, 1)(exp(x))
    beta = options.get("beta_factor", 1) / (1 + exp(-b))
    got = lb.oracle.gdn_gates(**case, **options, precision=113)
    np.testing.assert_array_equal(got[0], rounded(g))
    np.testing.assert_array_equal(got[1], rounded(beta))


@pytest.mark.parametrize(
    ("family", "options"), [("qwen3_5_text", {}), ("olmo_hybrid", {"beta_factor": 2})]
)
def test_the_formula_in_torch_is_what_a_gdn_layer_hands_to_its_rule(family, options, monkeypatch):
    model = small_models.build(family)
    layer = model.model.layers[0].linear_attn
    modeling = importlib.import_module(type(layer).__module__)
    rule, seen = modeling.torch_chunk_gated_delta_rule, {}

    def watched(*arrays, **keywords):
        seen.update(keywords)
        return rule(*arrays, **keywords)

    monkeypatch.setattr(modeling, "torch_chunk_gated_delta_rule", watched)
    monkeypatch.setattr(layer, "chunk_gated_delta_rule", watched, raising=False)
    for name, module in layer.named_children():
        if name in ("in_proj_a", "in_proj_b", "a_proj", "b_proj"):
            key = name.removeprefix("in_proj_")[0]
            module.register_forward_hook(lambda _, __, y, key=key: seen.update({key: y}))
    small_models.logits(model)
    gates = eager_gates(seen["a"], seen["b"], layer.A_log, layer.dt_bias, **options)
    lb.assert_bit_equal(gates, (seen["g"], seen["beta"]))


@pytest.mark.parametrize("options", [{"softplus": "log"}, {"lower_bound": -5.0}])
def test_the_formula_in_torch_is_the_forget_gate_of_a_kda_layer(options):
    modeling = pytest.importorskip("transformers.models.glm5_next.modeling_glm5_next")
    case = make(channels=8, magnitude=10)
    gate = modeling.Glm5NextTextForgetGate.__new__(modeling.Glm5NextTextForgetGate)
    vars(gate).update(
        f_a_proj=lambda x: x,
        f_b_proj=lambda x: x,
        head_dim=8,
        num_heads=4,
        safe_gate_lower_bound=options.get("lower_bound"),
        A_log=case["A_log"],
        dt_bias=case["dt_bias"],
    )
    lb.assert_bit_equal(eager_gates(**case, **options)[0], gate.forward(case["a"].flatten(2)))


@pytest.mark.parametrize(("sizes", "options"), FORMS)
def test_gradients_are_torchs_own_with_and_without_the_compiler(sizes, options, device):
    case = make(device, **sizes)
    expected = with_gradients(eager_gates, case, **options)
    lb.assert_bit_equal(with_gradients(lb.gdn_gates, case, **options), expected)
    torch.compiler.reset()
    compiled = torch.compile(lb.gdn_gates, fullgraph=True, backend="aot_eager")
    lb.assert_bit_equal(compiled(**case, **options), lb.gdn_gates(**case, **options))
    lb.assert_bit_equal(with_gradients(compiled, case, **options), expected)


def test_fewer_axes_and_other_strides_change_no_bit(device):
    case = make(device)
    g, beta = lb.gdn_gates(**case)
    for index in (1, (1, 2), (slice(None), slice(None, None, 2))):
        part = lb.gdn_gates(**case | {"a": case["a"][index], "b": case["b"][index]})
        lb.assert_bit_equal(part, (g[index], beta[index]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda c: {"a": c["a"][:1]}, ValueError, r"a: got shape \[1, 5, 4\], wanted \[2, 5, 4\]"),
        (lambda c: {"b": c["b"][None]}, ValueError, "b: got shape .* wanted"),
        (lambda c: {"A_log": c["A_log"][:2]}, ValueError, "A_log: got shape"),
        (lambda c: {"a": c["a"][..., None].expand(2, 5, 4, 2)}, ValueError, r"dt_bias: .*\[8\]"),
        (lambda c: {"a": c["a"].double()}, TypeError, "a: got float64"),
        (lambda c: {"softplus": "exact"}, ValueError, "softplus: got 'exact'"),
        (lambda c: {"lower_bound": float("-inf")}, ValueError, "lower_bound: got -inf"),
    ],
)
def test_bad_input_is_named(change, error, message):
    case = make()
    with pytest.raises(error, match=message):
        lb.gdn_gates(**case | change(case))
