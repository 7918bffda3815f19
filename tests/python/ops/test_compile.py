"""Each function gives its plain call's bits inside one graph of torch.compile."""

import subprocess
import sys

import pytest
import torch

import lastbit as lb
from lastbit import cases

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def copy_of(case):
    return {name: x.clone() if torch.is_tensor(x) else x for name, x in case.items()}


def assert_same_under_compile(function, case, **options):
    """The results, their strides, and whatever the call wrote into its arguments."""
    plain_case, compiled_case = copy_of(case), copy_of(case)
    expected, actual = function(**plain_case), compiled(function, **options)(**compiled_case)
    lb.assert_bit_equal(actual, expected)
    for name, x in plain_case.items():
        if torch.is_tensor(x) and x.is_floating_point():
            lb.assert_bit_equal(compiled_case[name], x, name=name)


def with_gradients(function, case):
    q, k = (case[name].clone().requires_grad_() for name in "qk")
    results = function(**case | {"q": q, "k": k})
    grads = [cases.to_torch({"g": cases.random(y.shape)}, y.device)["g"].to(y) for y in results]
    return *results, *torch.autograd.grad(results, (q, k), grads)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("shape", "recipe"),
    [
        ({"rotary_size": 16}, {}),
        ({"table_dtype": "float32"}, {}),
        ({"table_dtype": "float32"}, {"rounding": "wide", "backward": "step"}),
        (
            {"table_dtype": "float32", "angles": "pairs", "unsqueeze_dim": 2},
            {"table": "doubled", "round_tables": True, "rotated": "back"},
        ),
    ],
)
def test_rope_and_its_gradients(device, shape, recipe):
    case = cases.to_torch(cases.rope(tokens=5, key_heads=2, **shape), device) | recipe
    lb.assert_bit_equal(with_gradients(compiled(lb.rope), case), with_gradients(lb.rope, case))


def test_rope_in_place_keeps_its_gradients():
    def rotate(q, k, **rest):
        q, k = q * 2, k * 2
        lb.rope(q, k, **rest, inplace=True)
        return q, k

    case = cases.to_torch(cases.rope(tokens=5))
    lb.assert_bit_equal(with_gradients(compiled(rotate), case), with_gradients(rotate, case))


@pytest.mark.parametrize("inplace", [False, True])
def test_rope_of_q_alone_at_positions(inplace):
    case = cases.to_torch(cases.rope(tokens=3))
    case |= {"k": None, "cos": case["cos"][0], "sin": case["sin"][0], "inplace": inplace}
    assert_same_under_compile(lb.rope, case | {"positions": torch.tensor([[2, 0, 2]])})


def test_rope_backward():
    case = cases.to_torch(cases.rope(tokens=3, dtype="float32"))
    case |= {"grad_q": case.pop("q"), "grad_k": case.pop("k"), "dtype": torch.bfloat16}
    assert_same_under_compile(lb.rope_backward, case | {"pairing": "adjacent"})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "rule", [lb.chunk_gated_delta_rule, lb.recurrent_gated_delta_rule, lb.gated_delta_rule]
)
@pytest.mark.parametrize("keywords", [{}, {"output_final_state": True}, {"inplace_state": True}])
def test_the_rule(device, rule, keywords):
    case = cases.gated_delta_rule(tokens=5, key_size=64, key_heads=1, with_state=True)
    assert_same_under_compile(rule, cases.to_torch(case, device) | keywords)


def test_the_rule_on_packed_sequences():
    case = cases.to_torch(cases.gated_delta_rule(tokens=9, key_size=64))
    keywords = {"cu_seqlens": [0, 4, 9], "output_final_state": True, "scale": 0.25}
    assert_same_under_compile(lb.chunk_gated_delta_rule, case | keywords)


def test_a_server_decoding_from_a_pool():
    case = cases.to_torch(cases.gated_delta_rule(batch=3, tokens=1, key_size=64, with_state=True))
    case |= {name: case[name][:2, 0] for name in ("q", "k", "v", "g", "beta")}
    keywords = {"state_indices": torch.tensor([2, -1]), "inplace_state": True}
    assert_same_under_compile(lb.gated_delta_rule, case | keywords)


@pytest.mark.parametrize("device", DEVICES)
def test_the_inverse_and_the_convolution(device):
    inverse = cases.to_torch(cases.tri_inverse(count=2), device)
    assert_same_under_compile(lb.tri_inverse, inverse | {"dtype": torch.bfloat16})
    prefill = cases.causal_conv1d(tokens=5)
    assert_same_under_compile(lb.causal_conv1d, cases.to_torch(prefill, device))
    decode = cases.causal_conv1d(tokens=1, with_state=True)
    assert_same_under_compile(lb.causal_conv1d_update, cases.to_torch(decode, device))


def layer(q, k, v, g, beta, initial_state, cos, sin):
    q, k = lb.rope(q, k, cos, sin, 2)
    return lb.gated_delta_rule(q, k, v, g, beta, initial_state, False, True, inplace_state=True)


def layer_case(tokens, device="cpu"):
    case = cases.gated_delta_rule(tokens=tokens, key_size=64, with_state=True)
    del case["use_qk_l2norm_in_kernel"]
    tables = cases.rope(tokens=tokens, rotary_size=16)
    return cases.to_torch(case | {"cos": tables["cos"], "sin": tables["sin"]}, device)


def test_one_graph_serves_every_length():
    function = compiled(layer, dynamic=True)
    lb.assert_bit_equal(function(**layer_case(5)), layer(**layer_case(5)))
    with torch.compiler.set_stance("fail_on_recompile"):
        lb.assert_bit_equal(function(**layer_case(70)), layer(**layer_case(70)))


@pytest.mark.parametrize("device", DEVICES)
def test_inductor(device):
    assert_same_under_compile(layer, layer_case(5, device), backend="inductor")


def test_bad_arguments_get_the_usual_errors():
    case = cases.to_torch(cases.rope(tokens=3))
    with pytest.raises(ValueError, match="pairing: got 'odd'"):
        compiled(lb.rope)(**case, pairing="odd")
    with pytest.raises(ValueError, match="sin: got shape"):
        compiled(lb.rope)(**case | {"sin": case["sin"][:, :2]})


def test_a_gradient_that_is_not_given_is_still_refused():
    l = torch.zeros(4, 4, requires_grad=True)
    with pytest.raises(NotImplementedError, match="l: got a tensor that requires a gradient"):
        torch.compile(lb.tri_inverse, backend="eager")(l)


def test_the_operators_are_registered_by_the_first_compile_and_not_before():
    script = """
import sys, torch, lastbit as lb
l = torch.ones(4, 4)
expected = lb.tri_inverse(l)
assert "lastbit._torch.library" not in sys.modules
lb.assert_bit_equal(torch.compile(lb.tri_inverse, fullgraph=True, backend="eager")(l), expected)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
