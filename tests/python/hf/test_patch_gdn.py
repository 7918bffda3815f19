"""`lb.patch`: the swap of the gated delta rule."""

import functools
import sys
import warnings

import pytest
import torch
from transformers.models.qwen3_next import modeling_qwen3_next as modeling

import lastbit as lb
from lastbit import _core
from lastbit._base import eager
from small_models import DEVICES, HYBRIDS, build, decoded, logits, reasons, tokens

CHUNKED, RECURRENT = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"


@pytest.fixture
def model():
    return build("qwen3_next")


def with_the_twin(rule):
    def call(q, k, v, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, **_):
        flags = {"output_final_state": output_final_state, "profile": lb.profile_for()}
        flags["use_qk_l2norm_in_kernel"] = use_qk_l2norm_in_kernel
        return rule(q, k, v, g, beta, initial_state=initial_state, **flags)

    return call


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("family", HYBRIDS)
def test_no_bit_changes_on_a_gpu(family, dtype):
    model = build(family, "cuda", dtype)
    expected = [decoded(model, length, 3, batch) for length, batch in ((150, 2), (1, 1), (64, 1))]
    with lb.patch(model) as p:
        actual = [decoded(model, length, 3, batch) for length, batch in ((150, 2), (1, 1), (64, 1))]
    lb.assert_bit_equal(actual, expected)
    assert (p.calls["gated_delta_rule"], p.eager) == (12, {})
    assert (p.layer_eager, p.layer_calls["gated_rms_norm"]) == ({}, 6)
    assert p.layer_calls["gdn_decode_step"] == 6


def test_on_a_cpu_it_stays_eager_and_rope_is_served(model):
    expected = decoded(model)
    with lb.patch(model) as p:
        lb.assert_bit_equal(decoded(model), expected)
    assert p.calls == {"rope": 3, "gated_delta_rule": 0}
    assert set(p.eager) == {f"qwen3_next.{CHUNKED}", f"qwen3_next.{RECURRENT}"}
    assert "gpu_bits=True" in reasons(p)


@pytest.mark.parametrize("family", HYBRIDS)
def test_gpu_bits_runs_the_twin(monkeypatch, family):
    model = build(family)
    with lb.patch(model, gpu_bits=True) as p:
        actual = decoded(model, 70)
    assert (p.calls["gated_delta_rule"], p.eager) == (3, {})
    module = sys.modules[type(model).__module__]
    monkeypatch.setattr(module, CHUNKED, with_the_twin(lb.chunk_gated_delta_rule))
    monkeypatch.setattr(module, RECURRENT, with_the_twin(lb.recurrent_gated_delta_rule))
    lb.assert_bit_equal(actual, decoded(build(family), 70))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"linear_key_head_dim": 32}, "outside the envelope: head sizes"),
        ({"linear_key_head_dim": 320}, "outside the envelope"),
        ({"linear_num_key_heads": 4, "dtype": torch.float32}, "outside the envelope: eager's l2n"),
    ],
)
def test_outside_the_envelope_it_stays_eager(device, changes, reason):
    model = build("qwen3_next", device, **changes)
    expected = logits(model)
    with lb.patch(model, gpu_bits=True) as p:
        lb.assert_bit_equal(logits(model), expected)
    assert p.calls["gated_delta_rule"] == 0
    assert reason in reasons(p)


@pytest.mark.parametrize("device", DEVICES)
def test_under_autocast_prefill_stays_eager(device):
    model = build("qwen3_next", device, torch.float32, mlp_only_layers=[0, 1])
    with torch.autocast(device, torch.bfloat16):
        expected = decoded(model)
        with lb.patch(model, gpu_bits=True) as p:
            actual = decoded(model)
    comparable = slice(None if device == "cuda" else 1)
    lb.assert_bit_equal(actual[comparable], expected[comparable])
    assert p.eager[f"qwen3_next.{CHUNKED}"] == ["autocast changes eager's arithmetic"]
    assert p.calls["gated_delta_rule"] == (2 if lb.profile_for() == "hf-5.17-hopper" else 0)


@pytest.mark.gpu
def test_tf32_is_noticed_after_the_self_test_has_passed(monkeypatch):
    model = build("qwen3_next", "cuda")
    with lb.patch(model) as p:
        logits(model, 70)
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
        actual = logits(model, 70)
    lb.assert_bit_equal(actual, logits(model, 70))
    assert p.calls["gated_delta_rule"] == 1
    assert "TF32 is on" in reasons(p)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("part", [0, 1], ids=["output", "final state"])
def test_a_wrong_kernel_fails_the_self_test(monkeypatch, device, part):
    """On a GPU one bit is enough; on a CPU the results are zeros."""
    model, kernel = build("qwen3_next", device), _core.chunk_gated_delta_rule

    def wrong(*args):
        results = kernel(*args)
        if device == "cuda":
            results[part].view(torch.int16).view(-1)[-2] ^= 1
        else:
            results[part].zero_()
        return results

    expected = logits(model)
    monkeypatch.setattr(_core, "chunk_gated_delta_rule", wrong)
    with lb.patch(model, gpu_bits=True) as p:
        lb.assert_bit_equal(logits(model), expected)
    assert p.calls["gated_delta_rule"] == 0
    assert f"the self-test's {('output', 'final state')[part]} differs" in reasons(p)


def test_a_failed_launch_is_not_retried(monkeypatch, model):
    expected, launches = logits(model), []

    def fail(*args):
        launches.append(args)
        raise RuntimeError("too much shared memory")

    monkeypatch.setattr(_core, "chunk_gated_delta_rule", fail)
    with lb.patch(model, gpu_bits=True) as p:
        lb.assert_bit_equal([logits(model), logits(model)], [expected, expected])
    assert len(launches) == 1
    assert reasons(p) == "a launch failed, and is not tried again: too much shared memory"


def test_fla_is_replaced_even_where_a_call_stays_eager(monkeypatch):
    expected = logits(build("qwen3_next"))

    def fla_rule(*args, **keywords):
        raise AssertionError("FLA was called")

    fla_rule.__module__ = "fla.ops.gated_delta_rule.chunk"
    if hasattr(modeling, "chunk_gated_delta_rule"):  # the layer picks when it is built
        monkeypatch.setattr(modeling, "chunk_gated_delta_rule", fla_rule)
    else:
        body = eager.body_of(getattr(modeling, CHUNKED))
        monkeypatch.setattr(modeling, CHUNKED, functools.wraps(body)(lambda *a, **k: fla_rule()))
    model = build("qwen3_next")
    with pytest.warns(UserWarning, match="replaces FLA"):
        p = lb.patch(model)
    lb.assert_bit_equal(logits(model), expected)
    assert p.replaced == {f"qwen3_next.{CHUNKED}": "FLA"}
    p.undo()
    with pytest.raises(AssertionError, match="FLA was called"):
        logits(model)


@torch.no_grad()
def test_cu_seqlens_is_ignored_with_one_warning():
    model = build("qwen3_5_text")
    ids, offsets = tokens(model, batch=1), torch.tensor([0, 4, 9], dtype=torch.int32)
    with lb.patch(model, gpu_bits=True) as p, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [model(ids, cu_seq_lens_q=each).logits for each in (None, offsets, offsets)]
    lb.assert_bit_equal(results[1], results[0])
    assert sum("ignores cu_seqlens" in str(warning.message) for warning in caught) == 1
    assert p.calls["gated_delta_rule"] == 3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("key_size", "served"), [(64, 3), (32, 0)])
def test_compile(device, key_size, served):
    torch.compiler.reset()
    model = build("qwen3_next", device, linear_key_head_dim=key_size)
    with lb.patch(model, gpu_bits=True):
        expected = decoded(model)
    model.model.layers[0].linear_attn.compile(fullgraph=True, backend="aot_eager")
    with lb.patch(model, gpu_bits=True) as p:
        lb.assert_bit_equal(decoded(model), expected)
    assert p.calls["gated_delta_rule"] == served
    assert ("outside the envelope" in reasons(p)) == (served == 0)
