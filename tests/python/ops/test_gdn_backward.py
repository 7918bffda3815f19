"""The rule's gradients. test_recorded.py and test_gpu_parity.py hold their bits to eager's."""

import itertools
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import lastbit as lb
from lastbit import cases
from lastbit._base.profiles import DEFAULT_PROFILE
from lastbit._evidence import recorded
from lastbit._ops.gdn.backward_spec import by_autograd
from lastbit._ops.gdn.spec import eager_prefill

TOKEN_ARRAYS = ("q", "k", "v", "g", "beta")
ARRAYS = (*TOKEN_ARRAYS, "initial_state")
backward = lb.chunk_gated_delta_rule_backward
outside_the_envelope = pytest.mark.filterwarnings("ignore::lastbit.ParityWarning")


def make(device="cpu", **keywords):
    defaults = {"tokens": 70, "key_size": 64, "with_state": True, "dtype": "float32"}
    return cases.to_torch(cases.gated_delta_rule(**defaults | keywords), device)


def like(x, stream, count=None):
    shape = x.shape if count is None else (count, *x.shape[1:])
    return torch.from_numpy(cases.random(shape, stream=stream)).to(x)


def with_upstream(case):
    state = like(case["initial_state"], "grad state")
    return case | {"grad_out": like(case["v"], "grad out"), "grad_final_state": state}


def packed(case, offsets):
    states = like(case["initial_state"], "states", len(offsets) - 1)
    return with_upstream(case | {"initial_state": states, "cu_seqlens": offsets})


def tracking(case, names=ARRAYS):
    return case | {name: case[name].clone().requires_grad_() for name in names}


def moved(case, device):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in case.items()}


def test_autograd_gives_the_recorded_bits(device):
    entries = [e for e in recorded.load(DEFAULT_PROFILE).entries if e.trial.op == "training"]
    short = [e for e in entries if e.trial.case["tokens"] in (1, 30, 65, 70)]
    assert len(short) > 10
    for entry in short:
        found = by_autograd(lb.chunk_gated_delta_rule, **entry.trial.inputs(device))
        assert entry.matches(found), entry.trial.name


@outside_the_envelope
@settings(max_examples=15)
@given(
    profile=st.sampled_from(["hf-5.17-hopper", "hf-4.57-hopper", "invariant-1"]),
    tokens=st.integers(1, 140),
    key_size=st.integers(4, 140),
    value_size=st.integers(1, 70),
    key_heads=st.sampled_from([1, 2]),
    l2norm=st.booleans(),
    scale=st.sampled_from([None, 0.3]),
)
def test_any_size_is_accurate(profile, scale, **sizes):
    case = with_upstream(make(**sizes)) | {"scale": scale}
    true = lb.oracle.gated_delta_rule_backward(**case)
    for name, got, wanted in zip(ARRAYS, backward(**case, profile=profile), true, strict=True):
        assert lb.compare(got, wanted).rel_l2_error < 2e-5, name


def test_each_packed_sequence_gets_the_gradients_it_gets_alone(device):
    offsets = [0, 0, 1, 40, 40, 170, 200]
    case = packed(make(device, tokens=200, heads=4, key_heads=2), offsets)
    for missing in ({}, {"grad_final_state": None}):
        whole = backward(**case | missing)
        for n, (start, end) in enumerate(itertools.pairwise(offsets)):
            one = case | {name: case[name][:, start:end] for name in (*TOKEN_ARRAYS, "grad_out")}
            one |= {name: case[name][n : n + 1] for name in ("initial_state", "grad_final_state")}
            expected = (*(x[:, start:end] for x in whole[:5]), whole.initial_state[n : n + 1])
            lb.assert_bit_equal(tuple(backward(**one | missing | {"cu_seqlens": None})), expected)


def test_with_no_tokens_the_states_gradient_passes_through(device):
    case = with_upstream(make(device, tokens=0))
    lb.assert_bit_equal(backward(**case).initial_state, case["grad_final_state"])


def test_invariant_gradients_do_not_depend_on_batch_mates(device):
    case = with_upstream(make(device, batch=5, tokens=9)) | {"profile": "invariant-1"}
    alone = {name: x[:1] if torch.is_tensor(x) else x for name, x in case.items()}
    lb.assert_bit_equal(tuple(backward(**alone)), tuple(x[:1] for x in backward(**case)))


def test_a_sum_as_the_loss_sends_broadcast_gradients(device):
    case = make(device, dtype="bfloat16")
    leaves = tracking(case)
    out, state = lb.chunk_gated_delta_rule(**leaves, output_final_state=True)
    (out.sum() + state.sum()).backward()
    expected = backward(
        **case, grad_out=torch.ones_like(out), grad_final_state=torch.ones_like(state)
    )
    lb.assert_bit_equal(tuple(leaves[name].grad for name in ARRAYS), tuple(expected))


@pytest.mark.parametrize("name", ARRAYS)
def test_one_input_alone_gets_its_gradient(name):
    case = make(tokens=9)
    leaves = tracking(case, [name])
    out, state = lb.chunk_gated_delta_rule(**leaves, output_final_state=True)
    assert state.requires_grad == (name != "q")
    out.backward(case["v"])
    lb.assert_bit_equal(leaves[name].grad, getattr(backward(**case, grad_out=case["v"]), name))


def test_the_gates_gradients_lie_in_memory_as_eagers_do():
    """The sums and products that take them further back have orders that depend on it."""
    for tokens in (9, 70, 128):
        case = make(batch=2, tokens=tokens, dtype="bfloat16")
        ours, eager = (by_autograd(f, **case) for f in (lb.chunk_gated_delta_rule, eager_prefill))
        assert [x.stride() for x in ours[3:5]] == [x.stride() for x in eager[3:5]]


def test_numpy_arrays_give_the_same_bits():
    case = cases.gated_delta_rule(tokens=9)
    found = backward(**case, grad_out=case["v"])
    assert found.initial_state is None
    lb.assert_bit_equal(found[:5], by_autograd(lb.chunk_gated_delta_rule, **cases.to_torch(case)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(device, reentrant):
    def rule(*arrays):
        return lb.chunk_gated_delta_rule(*arrays, use_qk_l2norm_in_kernel=True)[0]

    case = make(device, with_state=False)
    leaves = [case[name].clone().requires_grad_() for name in TOKEN_ARRAYS]
    checkpoint(rule, *leaves, use_reentrant=reentrant).backward(case["v"])
    lb.assert_bit_equal(tuple(x.grad for x in leaves), backward(**case, grad_out=case["v"])[:5])


@pytest.mark.parametrize(("upstream", "with_state"), [("out", False), ("both", True)])
def test_a_compiled_call_has_the_same_gradients(device, upstream, with_state):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    rule = torch.compile(lb.chunk_gated_delta_rule, fullgraph=True, backend=backend, dynamic=True)
    case = make(device, heads=4, key_heads=2, dtype="bfloat16", with_state=with_state)
    expected = by_autograd(lb.chunk_gated_delta_rule, upstream, **case)
    lb.assert_bit_equal(by_autograd(rule, upstream, **case), expected)


def test_a_second_derivative_is_an_error_and_never_zero():
    leaves = tracking(make(tokens=9), ["k"])
    loss = lb.chunk_gated_delta_rule(**leaves)[0].sum()
    (gradient,) = torch.autograd.grad(loss, leaves["k"], create_graph=True)
    with pytest.raises(NotImplementedError, match="differentiate twice"):
        torch.autograd.grad(loss + gradient.square().sum(), leaves["k"])


def test_the_recurrent_rule_has_gradients_only_where_it_follows_no_eager():
    case = make(tokens=1)
    for rule in (lb.recurrent_gated_delta_rule, lb.gated_delta_rule):
        with pytest.raises(NotImplementedError, match=r"q: .* requires a gradient"):
            rule(**tracking(case))
        expected = backward(**case, grad_out=case["v"], profile="invariant-1")
        lb.assert_bit_equal(by_autograd(rule, **case, profile="invariant-1"), tuple(expected))
    prefill = make(tokens=2)
    expected = by_autograd(lb.chunk_gated_delta_rule, **prefill)
    lb.assert_bit_equal(by_autograd(lb.gated_delta_rule, **prefill), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda c: {"grad_out": c["v"][:, 1:]}, ValueError, "grad_out: got shape"),
        (lambda c: {"grad_out": c["v"].double()}, TypeError, "grad_out: got float64"),
        (lambda c: {"grad_final_state": c["v"]}, ValueError, "grad_final_state: got shape"),
        (lambda c: {"cu_seqlens": [0, 3]}, ValueError, "cu_seqlens: got 3"),
        (lambda c: {"k": c["k"].requires_grad_()}, NotImplementedError, "k: .* requires a grad"),
    ],
)
def test_bad_input_is_named(change, error, message):
    case = with_upstream(make(tokens=4))
    with pytest.raises(error, match=message):
        backward(**case | change(case))


@pytest.mark.parametrize(
    ("sizes", "change", "reason"),
    [
        ({"key_size": 20}, lambda c: {}, "head sizes"),
        ({}, lambda c: {"profile": "hf-4.57-hopper"}, "no gradients of its own"),
        ({"heads": 64, "key_heads": 1}, lambda c: {}, "64 or more heads"),
        ({}, lambda c: {"grad_final_state": c["initial_state"].mT}, "transposed gradient"),
        ({"heads": 48, "key_size": 256}, lambda c: {}, "may be -0"),
        ({"batch": 60, "heads": 4}, lambda c: {"grad_out": None}, "may be -0"),
    ],
)
def test_a_call_outside_the_envelope_warns(sizes, change, reason):
    case = with_upstream(make(**{"tokens": 1} | sizes))
    with pytest.warns(lb.ParityWarning, match=reason):
        backward(**case | change(case))


@pytest.mark.gpu
@outside_the_envelope
@given(
    tokens=st.integers(1, 200),
    key_size=st.integers(1, 256),
    value_size=st.integers(1, 256),
    heads=st.sampled_from([1, 2, 6]),
    dtype=st.sampled_from(["bfloat16", "float16", "float32"]),
    missing=st.sampled_from(["cu_seqlens", "grad_out", "grad_final_state", "initial_state"]),
    transposed=st.sampled_from([*TOKEN_ARRAYS, "grad_out"]),
)
def test_the_kernels_have_the_twins_bits_at_any_size_and_layout(missing, transposed, **sizes):
    case = with_upstream(make(key_heads=1, **sizes))
    case |= {transposed: case[transposed].mT.contiguous().mT, missing: None}
    lb.assert_bit_equal(backward(**moved(case, "cuda"))[:5], backward(**case)[:5])


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "tokens"), [(1, 9000), (3, 2400), (9, 500)])
def test_inputs_that_take_several_windows_have_eagers_bits(batch, tokens):
    case = make(
        "cuda", batch=batch, tokens=tokens, heads=32, key_heads=16, key_size=128, decay=1e-3
    )
    expected = by_autograd(eager_prefill, "both", **case)
    for _ in range(2):
        lb.assert_bit_equal(by_autograd(lb.chunk_gated_delta_rule, "both", **case), expected)


@pytest.mark.gpu
def test_packed_sequences_that_cross_windows_have_eagers_bits():
    offsets = [0, 30, 1500, 8900, 9000]
    case = make("cuda", tokens=9000, heads=32, key_size=128, with_state=False, decay=1e-3)
    whole = by_autograd(partial(lb.chunk_gated_delta_rule, cu_seqlens=offsets), **case)
    for start, end in itertools.pairwise(offsets):
        one = case | {name: case[name][:, start:end] for name in TOKEN_ARRAYS}
        lb.assert_bit_equal(
            tuple(x[:, start:end] for x in whole), by_autograd(eager_prefill, **one)
        )


@pytest.mark.gpu
def test_bad_offsets_on_the_gpu_make_every_gradient_nan():
    case = packed(make("cuda"), [0, 80, 70])
    assert all(x.isnan().all() for x in backward(**case))
