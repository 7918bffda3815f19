"""`lb.patch`: gradients through the gated delta rule, and options that change its arithmetic."""

import sys
from functools import partial

import pytest
import torch

import lastbit as lb
from lastbit import _core
from small_models import DEVICES, HYBRIDS, build, decoded, logits, reasons, tokens, trained

pytest.importorskip("transformers", minversion="5.17")

CHUNKED, RECURRENT = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
KEYWORDS = ("g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel")


def qwen(device="cpu", dtype=torch.bfloat16, **changes):
    return build("qwen3_5_text", device, dtype, attn_implementation="eager", **changes)


def replace_rules(monkeypatch, model, chunked, recurrent=None):
    """The unpatched way to put lastbit's functions in a model."""

    def as_hf(rule):
        return lambda q, k, v, **given: rule(q, k, v, **{name: given[name] for name in KEYWORDS})

    module = sys.modules[type(model).__module__]
    monkeypatch.setattr(module, CHUNKED, as_hf(chunked))
    monkeypatch.setattr(module, RECURRENT, as_hf(recurrent))


def optimised(model, batch):
    """The weights after ten steps."""
    optimiser = torch.optim.AdamW(model.train().parameters(), lr=1e-2)
    for length in (150, 64, 30, 200, 33, 128, 65, 44, 300, 2):
        ids = tokens(model, length, batch)
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return [weight.detach() for weight in model.parameters()]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "batch"), [(torch.bfloat16, 1), (torch.float32, 3)])
@pytest.mark.parametrize("family", HYBRIDS)
def test_ten_steps_end_with_the_weights_of_an_unpatched_model(family, dtype, batch):
    plain, patched = (build(family, "cuda", dtype, attn_implementation="eager") for _ in range(2))
    patched.gradient_checkpointing_enable()
    with lb.patch(patched) as p:
        weights = optimised(patched, batch)
    lb.assert_bit_equal(weights, optimised(plain, batch))
    assert p.calls["gated_delta_rule"] == 20  # checkpointing runs each twice
    assert "gated_delta_rule" not in " ".join(p.eager)
    assert [p.layer_calls[op] for op in ("causal_conv1d", "gdn_gates", "gated_rms_norm")] == [
        20
    ] * 3
    assert (p.layer_calls["norm_rope"], p.layer_eager) == (0 if "olmo" in family else 20, {})


def test_with_gpu_bits_training_runs_the_twin_as_inference_does(monkeypatch):
    model = qwen()
    with lb.patch(model, gpu_bits=True) as p:
        actual = trained(model, 70)
        lb.assert_bit_equal(actual[0].detach(), logits(model, 70))
    assert (p.calls["gated_delta_rule"], p.eager) == (2, {})
    replace_rules(monkeypatch, model, lb.chunk_gated_delta_rule)
    lb.assert_bit_equal(actual, trained(qwen(), 70))


def test_a_backward_pass_may_follow_the_undoing():
    model = qwen()
    with lb.patch(model, gpu_bits=True):
        expected = trained(model)[1:]
        model.zero_grad()
        loss = model(tokens(model), labels=tokens(model), use_cache=False).loss
    loss.backward()
    lb.assert_bit_equal([weight.grad for weight in model.parameters()], expected)


def assert_like_eager(actual, expected):
    """On a CPU the forward pass was the twin's, which is only close to eager's."""
    if actual[0].is_cuda:
        lb.assert_bit_equal(actual, expected)
    for got, wanted in zip(actual, expected, strict=True):
        assert lb.compare(got.detach(), wanted.detach()).rel_l2_error < 1e-3


@pytest.mark.parametrize("device", DEVICES)
def test_wrong_gradients_fail_the_self_test_and_eager_finds_them(monkeypatch, device):
    model, kernel = qwen(device, torch.float32), _core.chunk_gated_delta_rule_backward

    def wrong(*arguments):
        gradients, gap = kernel(*arguments)
        gradients[3].zero_()
        return gradients, gap

    expected = trained(model)
    monkeypatch.setattr(_core, "chunk_gated_delta_rule_backward", wrong)
    with lb.patch(model, gpu_bits=True) as p:
        assert_like_eager(trained(model), expected)
    assert "for its gradients, the self-test's gradient of g differs" in reasons(p)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("key_size", "served"), [(64, 1), (32, 0)])
def test_a_compiled_layer_trains(device, key_size, served):
    torch.compiler.reset()
    model = qwen(device, torch.float32, linear_key_head_dim=key_size)
    expected = trained(model)
    model.model.layers[0].linear_attn.compile(fullgraph=True, backend="aot_eager")
    with lb.patch(model, gpu_bits=True) as p:
        actual = trained(model)
    # A graph's gradients have other strides than eager's, so later sums have other orders.
    assert_like_eager([x.cpu() for x in actual], [x.cpu() for x in expected])
    assert p.calls["gated_delta_rule"] == served
    assert ("for its gradients" in reasons(p)) == (served == 0)


def test_an_old_profile_changes_only_the_rule(monkeypatch):
    model, profile = qwen(dtype=torch.float32), "hf-4.57-hopper"
    with lb.patch(model, profile=profile) as p:
        actual = decoded(model)
    assert (p.calls["gated_delta_rule"], p.eager) == (3, {})
    rules = (lb.chunk_gated_delta_rule, lb.recurrent_gated_delta_rule)
    replace_rules(monkeypatch, model, *(partial(rule, profile=profile) for rule in rules))
    lb.assert_bit_equal(actual, decoded(qwen(dtype=torch.float32)))


def test_a_plan_is_run(monkeypatch):
    model = qwen(dtype=torch.float32)
    with lb.patch(model, plan={"state": "bfloat16", "operands": "tf32"}):
        actual = decoded(model)
    simulate = partial(lb.simulate.gated_delta_rule, state="bfloat16")
    replace_rules(
        monkeypatch, model, partial(simulate, operands="tf32"), partial(simulate, rule="recurrent")
    )
    lb.assert_bit_equal(actual, decoded(qwen(dtype=torch.float32)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plan": {"state": "bfloat16"}}, "a plan has no gradients"),
        ({"profile": "hf-4.57-hopper"}, "hf-4.57-hopper has no gradients"),
    ],
)
def test_a_call_that_a_chosen_arithmetic_cannot_serve_raises(options, message):
    model = qwen()
    with lb.patch(model, **options), pytest.raises(NotImplementedError, match=message):
        trained(model)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rule": "chunked"}, ValueError, "rule: got 'chunked'"),
        ({"profile": "hf"}, ValueError, "profile: got 'hf'"),
        ({"rule": "recurrent", "profile": "hf-5.17-hopper"}, ValueError, "wanted 'invariant-1'"),
        ({"plan": "bfloat16"}, TypeError, "plan: got str"),
        ({"plan": {"scale": 1}}, ValueError, "plan: got 'scale'"),
        ({"plan": {"state": "int8"}}, ValueError, "state: got 'int8'"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_patched(options, error, message):
    model = qwen()
    with pytest.raises(error, match=message):
        lb.patch(model, **options)
    lb.patch(model).undo()
