"""The rule's features. Its bits are held to eager's in test_recorded.py and test_gpu_parity.py."""

import importlib.metadata
import itertools
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lastbit as lb
from lastbit import cases
from lastbit._ops.gdn.spec import eager_decode, eager_prefill

TOKEN_ARRAYS = ("q", "k", "v", "g", "beta")
RULES = [lb.chunk_gated_delta_rule, lb.recurrent_gated_delta_rule]
both_rules = pytest.mark.parametrize("rule", RULES)
outside_the_envelope = pytest.mark.filterwarnings("ignore::lastbit.ParityWarning")


def make(device="cpu", **keywords):
    case = cases.gated_delta_rule(**{"tokens": 70, "with_state": True} | keywords)
    return cases.to_torch(case, device) | {"output_final_state": True}


def states(count, like):
    shape = (count, *like["initial_state"].shape[1:])
    return torch.from_numpy(cases.random(shape, scale=0.25)).to(like["q"].device)


def tokens_of(case, start, end):
    return case | {name: case[name][:, start:end] for name in TOKEN_ARRAYS}


def assert_accurate(results, case, **keywords):
    for got, true in zip(results, lb.oracle.gated_delta_rule(**case, **keywords), strict=True):
        assert lb.compare(got, true).rel_l2_error < 3e-6


@outside_the_envelope
@given(
    rule=st.sampled_from(RULES),
    profile=st.sampled_from(["hf-5.17-hopper", "hf-4.57-hopper", "invariant-1"]),
    tokens=st.integers(1, 140),
    key_size=st.integers(1, 256),
    value_size=st.integers(1, 256),
    l2norm=st.booleans(),
)
def test_any_size_has_fp32_accuracy(rule, profile, **sizes):
    case = make(dtype="float32", beta_range=(0, 2 if sizes["l2norm"] else 0.5), **sizes)
    assert_accurate(rule(**case, profile=profile), case)


@outside_the_envelope
@pytest.mark.gpu
@both_rules
@pytest.mark.parametrize("sizes", [(1, 1), (8, 3), (32, 32), (50, 70), (100, 130), (129, 255)])
def test_kernel_equals_twin_outside_the_envelope(rule, sizes):
    for heads, tokens in ((1, 5), (5, 130)):
        keywords = {"key_size": sizes[0], "value_size": sizes[1], "heads": heads, "tokens": tokens}
        lb.assert_bit_equal(rule(**make("cuda", **keywords)), rule(**make(**keywords)))


@outside_the_envelope
@pytest.mark.parametrize("chunk_size", [16, 32, 128, 7])
@pytest.mark.parametrize("magnitude", [1, 1e-44])
def test_other_chunk_sizes(chunk_size, magnitude, device):
    keywords = {"dtype": "float32", "tokens": 200, "magnitude": magnitude}
    results = lb.chunk_gated_delta_rule(**make(device, **keywords), chunk_size=chunk_size)
    followed = chunk_size if chunk_size in (16, 32) else 64
    lb.assert_bit_equal(
        results, lb.simulate.gated_delta_rule(**make(**keywords), chunk_size=followed)
    )
    if magnitude == 1:
        assert_accurate(results, make(**keywords))


@both_rules
def test_it_agrees_with_eager_on_a_cpu_to_fp32_accuracy(rule):
    case = make(dtype="float32", batch=2)
    eager = (eager_prefill if rule is lb.chunk_gated_delta_rule else eager_decode)(**case)
    for got, expected in zip(rule(**case), eager, strict=True):
        assert lb.compare(got, expected).rel_l2_error < 3e-6


@both_rules
def test_key_heads_are_grouped_and_the_scale_is_used(rule, device):
    case = make(device, heads=6, key_heads=2, dtype="float32")
    expanded = case | {name: case[name].repeat_interleave(3, 2) for name in "qk"}
    lb.assert_bit_equal(rule(**case), rule(**expanded))
    lb.assert_bit_equal(rule(**case, scale=128**-0.5), rule(**case))
    assert_accurate(rule(**case, scale=0.3), case, scale=0.3)


@both_rules
def test_strides_and_each_inputs_own_dtype(rule, device):
    case = make(device)
    expected = rule(**case)
    # HF's layer hands over transposes of the convolution's output.
    transposed = {
        name: case[name].movedim(1, -1).contiguous().movedim(-1, 1) for name in TOKEN_ARRAYS
    }
    lb.assert_bit_equal(rule(**case | transposed), expected)
    shifted = {
        name: torch.cat([x[..., :1], x], -1)[..., 1:]
        for name, x in case.items()
        if torch.is_tensor(x)
    }
    lb.assert_bit_equal(rule(**case | shifted), expected)
    lb.assert_bit_equal(
        rule(**case | {name: case[name].float() for name in ("k", "v", "beta")}), expected
    )
    narrow = case["initial_state"].half()
    lb.assert_bit_equal(
        rule(**case | {"initial_state": narrow}), rule(**case | {"initial_state": narrow.float()})
    )


@pytest.mark.parametrize("rule", [*RULES, lb.gated_delta_rule])
@pytest.mark.parametrize("key_size", [64, 128])
def test_each_packed_sequence_gets_the_bits_it_gets_alone(rule, key_size, device):
    offsets = [0, 1, 1, 4, 68, 69, 400, 1500] if rule is not RULES[1] else [0, 1, 1, 4, 30]
    case = make(device, tokens=offsets[-1], key_size=key_size)
    case["initial_state"] = states(len(offsets) - 1, case)
    out, final = rule(**case, cu_seqlens=torch.tensor(offsets, dtype=torch.int32, device=device))
    for n, (start, end) in enumerate(itertools.pairwise(offsets)):
        alone = tokens_of(case, start, end) | {"initial_state": case["initial_state"][n : n + 1]}
        lb.assert_bit_equal((out[:, start:end], final[n : n + 1]), rule(**alone))


@both_rules
def test_only_the_invariant_profile_ignores_batch_mates(rule, device):
    case = make(
        device, batch=20, tokens=100 if rule is RULES[0] else 7, key_size=96, dtype="float32"
    )
    first = {name: x[:1] if torch.is_tensor(x) else x for name, x in case.items()}
    together = [x[:1] for x in rule(**case, profile="invariant-1")]
    lb.assert_bit_equal(rule(**first, profile="invariant-1"), together)
    assert not lb.compare(rule(**first)[0], rule(**case)[0][:1]).equal


@both_rules
def test_a_pool_is_updated_in_place_and_padding_is_left_alone(rule, device):
    case = make(device, batch=4, tokens=3)
    pool = states(12, case)[::2]
    before = pool.clone()
    slots, live = [4, -1, 0, 5], [0, 2, 3]
    out, returned = rule(**case | {"initial_state": pool}, state_indices=slots, inplace_state=True)
    expected_out, expected_state = rule(**case | {"initial_state": before[slots]})
    expected_out[1] = 0
    before[[4, 0, 5]] = expected_state[live]
    assert returned is pool
    lb.assert_bit_equal((out, pool), (expected_out, before))


def test_one_entry_point_picks_as_hfs_layer_does(device):
    for tokens, with_state, rule in (
        (1, True, RULES[1]),
        (1, False, RULES[0]),
        (2, True, RULES[0]),
    ):
        case = make(device, batch=3, tokens=tokens, with_state=with_state)
        lb.assert_bit_equal(lb.gated_delta_rule(**case), rule(**case))


def test_a_servers_flat_inputs(device):
    case = make(device, batch=3, tokens=1)
    out, state = lb.recurrent_gated_delta_rule(**case)
    flat = case | {name: case[name][:, 0] for name in TOKEN_ARRAYS}
    lb.assert_bit_equal(lb.gated_delta_rule(**flat), (out[:, 0], state))

    case = make(device, with_state=False)
    flat = case | {name: case[name][0] for name in TOKEN_ARRAYS}
    for offsets in (None, [0, 30, 70]):
        out, state = lb.chunk_gated_delta_rule(**case, cu_seqlens=offsets)
        lb.assert_bit_equal(lb.gated_delta_rule(**flat, cu_seqlens=offsets), (out[0], state))


@both_rules
@pytest.mark.parametrize("name", [*TOKEN_ARRAYS, "initial_state"])
def test_a_nan_never_vanishes(rule, name, device):
    case = make(device)
    case[name][(0, 1 if name == "initial_state" else 66, 1, 0)[: case[name].ndim]] = torch.nan
    out, state = rule(**case)
    assert out[0, 66, 1].isnan().any()
    assert name == "q" or state[0, 1].isnan().any()
    assert out[0, :, 0].isfinite().all()


@both_rules
@pytest.mark.parametrize("empty", ["batch", "tokens", "heads", "value_size"])
def test_empty_inputs(rule, empty, device):
    case = make(device, **{empty: 0})
    out, state = rule(**case)
    assert out.shape == case["v"].shape
    lb.assert_bit_equal(state, case["initial_state"])


def test_the_state_comes_only_on_request_and_in_the_inputs_kind():
    case = cases.gated_delta_rule()
    out, state = lb.chunk_gated_delta_rule(**case)
    assert state is None
    assert type(out) is type(case["q"])
    assert out.dtype == case["q"].dtype


@pytest.mark.parametrize(
    ("rule", "keywords", "options", "reason"),
    [
        (RULES[0], {"key_size": 32}, {}, "head sizes"),
        (RULES[0], {"heads": 1}, {}, "one head"),
        (RULES[0], {}, {"chunk_size": 128}, "chunk sizes"),
        (RULES[1], {"heads": 1, "key_size": 64}, {}, "state columns"),
    ],
)
def test_outside_the_envelope_it_warns_once(rule, keywords, options, reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            rule(**make(**keywords), **options)
    (warning,) = caught
    assert warning.category is lb.ParityWarning
    assert reason in str(warning.message)
    assert warning.filename == __file__


def test_layouts_that_eager_sums_otherwise_are_outside_the_envelope():
    case = make(dtype="float32", tokens=2)
    with pytest.warns(lb.ParityWarning, match="transposed or broadcast initial state"):
        lb.recurrent_gated_delta_rule(**case | {"initial_state": case["initial_state"].mT})
    with pytest.warns(lb.ParityWarning, match="not innermost"):
        lb.chunk_gated_delta_rule(**case | {"k": case["k"].mT.contiguous().mT})


def test_profiles_by_transformers_release():
    assert [lb.profile_for(v) for v in ("4.57.6", "5.16.1")] == ["hf-4.57-hopper"] * 2
    assert [lb.profile_for(v) for v in ("5.17.0.dev0", "5.27.1")] == ["hf-5.17-hopper"] * 2
    assert lb.profile_for() == lb.profile_for(importlib.metadata.version("transformers"))
    with pytest.warns(lb.ParityWarning, match="newest release covered"):
        lb.profile_for("9.0.0")
    for version in ("4.56.2", "latest"):
        with pytest.raises(ValueError, match=f"transformers_version: got '{version}'"):
            lb.profile_for(version)


@both_rules
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            lambda c: {"q": c["q"][0]},
            ValueError,
            r"q: got shape \[70, 2, 128\], wanted \[B, T, Hk, K\]",
        ),
        (lambda c: {"k": c["k"][..., :64]}, ValueError, "k: got shape"),
        (lambda c: {"v": c["v"][:, :5]}, ValueError, "v: got shape"),
        (lambda c: {"g": c["g"].mT}, ValueError, r"g: got shape \[1, 2, 70\], wanted \[1, 70, 2\]"),
        (lambda c: {"g": c["g"].double()}, TypeError, "g: got float64"),
        (lambda c: {"beta": None}, TypeError, "beta: got NoneType"),
        (
            lambda c: {n: c[n].repeat(1, 1, 2, 1) for n in "qk"},
            ValueError,
            "wanted a multiple of k's 4",
        ),
        (
            lambda c: {n: c[n].repeat(1, 1, 1, 3) for n in "qk"},
            ValueError,
            "size of 384, wanted 1 to 256",
        ),
        (
            lambda c: {"initial_state": c["initial_state"][0]},
            ValueError,
            "initial_state: got shape",
        ),
        (
            lambda c: {"initial_state": c["initial_state"].half()},
            TypeError,
            "initial_state: got float16",
        ),
        (lambda c: {"cu_seqlens": [0, 71]}, ValueError, "cu_seqlens: got 71 at index 1"),
        (lambda c: {"cu_seqlens": [1, 70]}, ValueError, "cu_seqlens: got 1 at index 0"),
        (lambda c: {"cu_seqlens": [0.0, 70.0]}, TypeError, "cu_seqlens: got a list of float64"),
        (
            lambda c: {"state_indices": [1]},
            ValueError,
            "state_indices: got 1 .* the pool's 1 slots",
        ),
        (lambda c: {"state_indices": [0, 0], "cu_seqlens": [0, 1, 70]}, ValueError, "slot 0 twice"),
        (
            lambda c: {"state_indices": [0], "inplace_state": False},
            ValueError,
            "inplace_state: got False",
        ),
        (
            lambda c: {"g": c["initial_state"][:, 0, :70, :2]},
            ValueError,
            "final_state: .* overlaps g",
        ),
        (lambda c: {"scale": float("nan")}, ValueError, "scale: got nan"),
        (lambda c: {"profile": "hf"}, ValueError, "profile: got 'hf', wanted one of"),
        (
            lambda c: {"v": c["v"].requires_grad_()},
            NotImplementedError,
            "v: .* requires a gradient",
        ),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(rule, change, error, message):
    case = make()
    with pytest.raises(error, match=message):
        rule(**case | {"inplace_state": True} | change(case))
    lb.assert_bit_equal(case["initial_state"], make()["initial_state"])


def test_no_gradient_is_cut_silently():
    case = make()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="g: "):
        lb.chunk_gated_delta_rule(
            **case | {"g": torch.autograd.forward_ad.make_dual(case["g"], case["g"])}
        )
    case["q"].requires_grad_()
    with torch.no_grad():
        assert lb.chunk_gated_delta_rule(**case)[0].isfinite().all()


def test_flush_to_zero_in_the_caller_changes_nothing():
    case = make(dtype="float32", magnitude=1e-39)
    expected = lb.chunk_gated_delta_rule(**case)
    torch.set_flush_denormal(True)
    try:
        results = lb.chunk_gated_delta_rule(**case)
    finally:
        torch.set_flush_denormal(False)
    lb.assert_bit_equal(results, expected)
