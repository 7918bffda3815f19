"""An op that a user defines by a reference function and a generator."""

import pytest
import torch
import torch.nn.functional as F

import lastbit as lb
from lastbit.checker import define, replay

QUIET = {"save_to": False, "progress": False, "quick": True}


def swiglu(x, gate, weight, limit=None):
    gate = gate.float() if limit is None else gate.float().clamp(max=limit)
    return (x.float() * F.silu(gate) * weight).to(x.dtype)


def inputs(rows, tokens, size, limit):
    x, gate = torch.randn(2, rows, tokens, size)
    return {"x": x, "gate": gate, "weight": torch.randn(size), "limit": limit}


SWIGLU = define(
    "swiglu", swiglu, inputs, differentiable=("x", "gate"), choices={"limit": (None, 1)}
)


def names(verdict):
    return [finding.name for finding in verdict.findings]


def test_the_axes_are_found_by_trying_the_generator():
    assert SWIGLU.letters == {"x": "bt-", "gate": "bt-", "weight": "-", "out": "bt-"}


def test_the_truth_is_in_fp64_though_the_reference_casts():
    def reference(x):
        return (x.float() + 2**-40) * (torch.arange(1, 3) / 3).to(torch.bfloat16)

    op = lb.checker._ops.op_for(define("thirds", reference, lambda: {"x": torch.ones(2)}), {})
    assert op.truth(op.case({}))["out"].tolist() == [(1 + 2**-40) * (i / 3) for i in (1, 2)]
    assert torch.get_default_dtype() == torch.float32


def test_sound_kernels_pass_and_only_the_reference_has_its_bits():
    def in_own_dtype(a, b, w, limit):
        return a * w * F.silu(b if limit is None else b.clamp(max=limit))

    lb.check(SWIGLU, swiglu, exact=True, supports="gradients", **QUIET).assert_ok()
    options = {"dtypes": ("bfloat16", "float32"), "exact": True}
    assert names(lb.check(SWIGLU, in_own_dtype, **options, **QUIET)) == ["bits differ"]


def test_sums_in_another_order_are_sound():
    def attention(q, k, v):
        return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v

    def generate(heads, size):
        return dict(zip("qkv", torch.randn(3, 2, heads, 33, size), strict=True))

    op = define("attention", attention, generate)
    lb.check(op, F.scaled_dot_product_attention, sizes=32, **QUIET).assert_ok()


@pytest.mark.parametrize(
    ("kernel", "name", "words"),
    [
        (lambda x, g, w, limit: swiglu(x, g, w), "limit", "only with limit=1"),
        (lambda x, g, w, limit: swiglu(x.float(), g, w, limit) * 1.005, "x factor", "1.005"),
        (lambda x, g, w, limit: swiglu(x, g.roll(1, 1), w, limit), "gate shifted", "token"),
        (lambda x, g, w, limit: swiglu(x, g.detach() + 0 * g, w, limit), "zero gradient", "gate"),
    ],
)
def test_faults_are_named(kernel, name, words):
    verdict = lb.check(SWIGLU, kernel, dtypes="bfloat16", **QUIET)
    assert names(verdict) == [name], verdict
    assert words in verdict.findings[0].evidence


def test_an_epsilon_shows_though_only_a_sum_meets_it():
    def add_and_norm(x, residual, eps=1e-6):
        return F.rms_norm(x.float() + residual, (32,), eps=eps).to(x.dtype)

    def generate(tokens):
        return {name: torch.randn(tokens, 32) for name in ("x", "residual")}

    op = define("add_and_norm", add_and_norm, generate)
    verdict = lb.check(op, lambda x, r: add_and_norm(x, r, 1e-5), dtypes="bfloat16", **QUIET)
    assert "when all inputs are very small" in verdict.findings[0].evidence
    assert list(verdict.coverage.largest) == ["tokens"]


def test_a_fault_from_some_length_on_is_bisected_saved_and_replayed(tmp_path):
    def kernel(x, gate, weight, limit):
        x = x.clone()
        x[:, 300:] = 0
        return swiglu(x, gate, weight, limit)

    verdict = lb.check(SWIGLU, kernel, dtypes="bfloat16", sizes=16, quick=True, save_to=tmp_path)
    (finding,) = verdict.findings
    assert finding.case.inputs["x"].shape[1] == 301
    assert replay(finding.path, kernel, op=SWIGLU).exit_code == 1
    assert replay(finding.path, swiglu, op=SWIGLU).ok
    with pytest.raises(ValueError, match="wanted the definition of 'swiglu'"):
        replay(finding.path, swiglu)


def test_a_child_needs_only_the_kernel():
    op = define("double", lambda x: 2 * x, lambda tokens: {"x": torch.randn(tokens, 8)})
    verdict = lb.check(op, lambda x: x + x, arrays="numpy", isolate=True, **QUIET)
    verdict.assert_ok()
    assert verdict.invariance == {"splitting": True}


def test_a_check_leaves_torchs_random_state_alone():
    before = torch.get_rng_state()
    lb.check(SWIGLU, swiglu, dtypes="float32", sizes=8, seed=3, **QUIET)
    assert torch.equal(torch.get_rng_state(), before)


def one():
    return {"x": torch.ones(3)}


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("rope", torch.neg, one), {}, "name: got 'rope'"),
        (("a/b", torch.neg, one), {}, "name: got 'a/b'"),
        (("f", None, one), {}, "reference: got NoneType"),
        (("f", lambda x: x, lambda n: {}), {}, "generate: got a failure"),
        (("f", lambda x: x, lambda: [1]), {}, "generate: got list, wanted a dict"),
        (("f", lambda x: x, lambda: {"x": 1}), {}, "wanted an array of floats too"),
        (("f", lambda y: y, one), {}, "reference: got a failure on the inputs"),
        (("f", lambda x: x.argmax(), one), {}, "reference: got torch.int64"),
        (("f", lambda x: x, one), {"differentiable": "y"}, "differentiable: got 'y'"),
        (("f", lambda x: x, one), {"choices": {"mode": [1]}}, "choices: got 'mode'"),
    ],
)
def test_a_bad_definition_is_named(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        define(*arguments, **options)
