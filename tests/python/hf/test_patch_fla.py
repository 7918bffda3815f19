"""`lb.patch(model, profile="fla-0.6-hopper")` in a model that calls FLA."""

import functools
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lastbit as lb
from lastbit._base import eager
from small_models import build, decoded, logits, reasons, tokens, trained

FLA = "fla-0.6-hopper"
RULES = {
    "torch_chunk_gated_delta_rule": lb.chunk_gated_delta_rule,
    "torch_recurrent_gated_delta_rule": lb.recurrent_gated_delta_rule,
}


@pytest.fixture
def fla_calls(monkeypatch):
    """Makes HF call a stand-in for FLA, and lists its calls. It is eager, where the twin is not."""
    pytest.importorskip("transformers", minversion="5.17")
    from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

    calls = []

    def install(name, rule):
        body = eager.body_of(getattr(modeling, name))

        def fla(q, k, v, g, beta, cu_seqlens=None, **options):
            calls.append(cu_seqlens)
            options = {x: options[x] for x in options if x in inspect.signature(body).parameters}
            if q.requires_grad or q.shape[3] != 64:
                return body(q, k, v, g, beta, **options)
            return rule(q, k, v, g, beta, **options, cu_seqlens=cu_seqlens, profile=FLA)

        fla.__module__ = "fla.ops.gated_delta_rule"
        monkeypatch.setattr(modeling, name, functools.wraps(body)(lambda *a, **k: fla(*a, **k)))

    for name, rule in RULES.items():
        install(name, rule)
    return calls


def test_lastbit_serves_prefill_and_decode(fla_calls):
    model = build("qwen3_5_text")
    expected = decoded(model, 70)
    with lb.patch(model, profile=FLA) as p:
        lb.assert_bit_equal(decoded(model, 70), expected)
    assert (p.calls["gated_delta_rule"], p.eager, len(fla_calls)) == (3, {}, 3)


@torch.no_grad()
def packed(model):
    return model(tokens(model, batch=1), cu_seq_lens_q=torch.tensor([0, 4, 9])).logits


@pytest.mark.parametrize(
    ("run", "changes", "reason"),
    [
        (trained, {}, "needs a gradient"),
        (packed, {}, "cu_seqlens"),
        (logits, {"linear_key_head_dim": 32}, "outside the envelope"),
    ],
)
def test_the_rest_stays_with_fla(fla_calls, run, changes, reason):
    model = build("qwen3_5_text", **changes)
    expected = run(model)
    with lb.patch(model, profile=FLA) as p:
        lb.assert_bit_equal(run(model), expected)
    assert (p.calls["gated_delta_rule"], len(fla_calls)) == (0, 2)
    assert reason in reasons(p)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("elements_of_a_thread", [8, 4])
def test_no_bit_changes_beside_real_fla(elements_of_a_thread):
    """In a process of its own, since conftest.py hides FLA from HF. With 4 elements for each thread
    FLA's l2norm has other bits, so the self-test must leave prefill to it."""
    served = 3 if elements_of_a_thread == 8 else 2
    script = f"""
import importlib.util, sys
if not importlib.util.find_spec("fla"):
    sys.exit(5)
sys.path.append({str(Path(__file__).parents[1])!r})
import lastbit as lb
from lastbit._evidence.fla import l2norm_held
from small_models import build, decoded
model = build("qwen3_5_text", "cuda")
warps = 8 * model.config.linear_key_head_dim // (32 * {elements_of_a_thread})
with l2norm_held(rows=8, warps=warps):
    expected = decoded(model, 150, batch=1)
    with lb.patch(model, profile={FLA!r}) as p:
        lb.assert_bit_equal(decoded(model, 150, batch=1), expected)
assert (p.calls["gated_delta_rule"], len(p.replaced)) == ({served}, 2), p
assert ["self-test differs" in str(why) for why in p.eager.values()] == [True] * {3 - served}, p
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    if result.returncode == 5:
        pytest.skip("FLA is not installed")
    assert result.returncode == 0, result.stderr
