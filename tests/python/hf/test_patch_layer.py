"""`lb.patch`: the convolution, the gates, the norms and the one-launch step.

On a CPU they are served only in a profile that is asked for, and then have a GPU's bits. So there
the tests compare two ways to serve a call, and on a GPU they also compare with eager.
"""

import copy
import importlib.util
import inspect

import pytest
import torch
import transformers

import lastbit as lb
from lastbit import _core
from lastbit._base.eager import body_of
from small_models import build, decoded, gdn_layer, layer_reasons, logits, tokens, trained

modeling = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
pytest.importorskip("transformers", minversion="5.17")

HOPPER = "hf-5.17-hopper"
ONE_PREFILL_TWO_STEPS = {
    "causal_conv1d": 2,
    "gdn_gates": 2,
    "gated_rms_norm": 2,
    "norm_rope": 3,
    "gdn_decode_step": 1,
}


def qwen(device="cpu", dtype=torch.bfloat16, family="qwen3_5_text", **changes):
    """No two of the norms' weights are equal."""
    model = build(family, device, dtype, attn_implementation="eager", **changes)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("norm.weight"):
                weight += 0.2 * torch.randn(weight.shape).to(weight)
    return model


def baseline(model, run):
    """On a GPU, eager. On a CPU, the twins one by one, which hooks on the norms bring about."""
    if model.device.type == "cuda":
        return run(model)
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        if name.endswith("norm"):
            module.register_forward_hook(lambda *_: None)
    with lb.patch(model, profile=HOPPER) as p:
        results = run(model)
    assert p.layer_calls["gdn_decode_step"] == 0
    return results


@pytest.mark.parametrize("family", ["qwen3_5_text", "olmo_hybrid", "kimi_linear"])
def test_by_default_a_cpu_runs_the_models_own_code(family):
    model = qwen(family=family)
    expected = decoded(model), trained(model)
    with lb.patch(model) as p:
        lb.assert_bit_equal((decoded(model), trained(model)), expected)
    assert not any(p.layer_calls.values())
    assert {*map(tuple, p.layer_eager.values())} == {
        ("on a CPU eager has other bits than on a GPU",)
    }


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "olmo_hybrid", "kimi_linear"])
def test_every_op_is_served(device, family):
    model = qwen(device, family=family)
    expected = baseline(model, decoded)
    with lb.patch(model, profile=HOPPER) as p:
        lb.assert_bit_equal(decoded(model), expected)
    has_norms = family.startswith("qwen")
    assert p.layer_calls == ONE_PREFILL_TWO_STEPS | {"norm_rope": 3 * has_norms}
    no_kernel = (family, device) == ("kimi_linear", "cuda")
    assert p.calls == {"rope": 3 * (family != "kimi_linear"), "gated_delta_rule": 3 - no_kernel}
    assert p.layer_eager == {}


def test_the_stretch_is_lastbits_four_ops():
    layer, x = gdn_layer(qwen(dtype=torch.float32)), torch.randn(2, 9, 64)
    with torch.no_grad():
        mixed = lb.causal_conv1d(layer.in_proj_qkv(x).mT, layer.conv1d.weight[:, 0])
        q, k, v = mixed.mT.unflatten(2, (-1, 64)).split([2, 2, 4], 2)
        gates = lb.gdn_gates(layer.in_proj_a(x), layer.in_proj_b(x), layer.A_log, layer.dt_bias)
        out, _ = lb.chunk_gated_delta_rule(q, k, v, *gates, use_qk_l2norm_in_kernel=True)
        out = lb.gated_rms_norm(out, layer.in_proj_z(x).view_as(out), layer.norm.weight)
        with lb.patch(layer, profile=HOPPER):
            lb.assert_bit_equal(layer(x), layer.out_proj(out.flatten(2)))


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_nothing_is_copied_between_the_ops(device):
    layer, x = gdn_layer(qwen(device)), torch.randn(2, 9, 64).to(device, torch.bfloat16)
    with torch.no_grad(), lb.patch(layer, profile=HOPPER):
        layer(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            layer(x)
    names = {event.name for event in profile.events()}
    assert "aten::linear" in names
    assert not names & {"aten::copy_", "aten::clone", "aten::repeat_interleave", "aten::sigmoid"}


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3", "gemma3_text"])
def test_attention_gets_eagers_strides(monkeypatch, device, family):
    model, strides = build(family, device), []
    attend = torch.nn.functional.scaled_dot_product_attention

    def spy(q, k, *args, **keywords):
        strides.append((q.stride(), k.stride()))
        return attend(q, k, *args, **keywords)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    decoded(model, batch=1)
    expected, strides[:] = list(strides), []
    with lb.patch(model, profile=HOPPER) as p:
        decoded(model, batch=1)
    assert (strides, len(strides)) == (expected, p.layer_calls["norm_rope"])


@torch.no_grad()
def generated(model, **options):
    """With padding on the left of one row."""
    ids = tokens(model)
    mask = torch.ones_like(ids)
    mask[0, :4] = 0
    options |= {"min_new_tokens": 4, "max_new_tokens": 4, "return_dict_in_generate": True}
    return model.generate(ids, attention_mask=mask, output_logits=True, **options).logits


@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, 2), ({"num_beams": 2}, 0), ({"cache_implementation": "static"}, 2)],
    ids=["greedy", "beams", "static cache"],
)
def test_generation_with_padding(device, options, steps):
    model, options = qwen(device), options | {"disable_compile": True}
    expected = baseline(model, lambda model: generated(model, **options))
    with lb.patch(model, profile=HOPPER) as p, torch.inference_mode():
        lb.assert_bit_equal(generated(model, **options), expected)
    assert (p.layer_calls["gdn_decode_step"], p.calls["gated_delta_rule"]) == (steps, 4)


def test_a_cache_that_keeps_its_old_states_is_not_overwritten(monkeypatch, device):
    model, history = qwen(device), []

    def keep(cache, state, index):
        cache.layers[index].recurrent_states[0] = state
        history.append((state, state.clone()))

    expected = baseline(model, decoded)
    monkeypatch.setattr(transformers.DynamicCache, "update_recurrent_state", keep)
    with lb.patch(model, profile=HOPPER) as p:
        lb.assert_bit_equal(decoded(model), expected)
    lb.assert_bit_equal(*zip(*history, strict=True))
    assert (p.layer_calls["gdn_decode_step"], p.layer_calls["causal_conv1d"]) == (0, 3)


def test_hooks_see_what_they_always_did(device):
    model, seen = qwen(device), []
    layer, attention = gdn_layer(model), model.model.layers[1].self_attn
    for module in (layer.norm, layer.in_proj_a, attention.q_norm):
        module.register_forward_hook(lambda _, args, out: seen.append([*args, out]))
    layer.norm.register_forward_hook(lambda _, args, out: out * 2)
    expected, seen[:] = (baseline(model, decoded), list(seen)), []
    with lb.patch(model, profile=HOPPER) as p:
        lb.assert_bit_equal((decoded(model), seen), expected)
    assert (len(seen), p.layer_calls["gated_rms_norm"], p.calls["rope"]) == (9, 3, 3)
    assert "the norm has hooks" in layer_reasons(p)


@pytest.mark.parametrize(("family", "reentrant"), [("qwen3_5_text", False), ("kimi_linear", True)])
def test_training_with_checkpoints_and_frozen_weights(device, family, reentrant):
    model = qwen(device, family=family).train()
    gdn_layer(model).conv1d.requires_grad_(False)
    expected = baseline(model, trained)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with lb.patch(model, profile=HOPPER) as p:
        lb.assert_bit_equal(trained(model), expected)
    assert (p.layer_calls["causal_conv1d"], p.layer_eager) == (2, {})


@pytest.mark.slow
def test_compile(device):
    torch.compiler.reset()
    model = qwen(device)
    expected = baseline(model, lambda model: (decoded(model, steps=1), trained(model)))
    for layer in (gdn_layer(model), model.model.layers[1].self_attn):
        layer.compile(fullgraph=True, backend="aot_eager")
    with lb.patch(model, profile=HOPPER) as p:
        lb.assert_bit_equal(decoded(model, steps=1), expected[0])
        results = trained(model)
    lb.assert_bit_equal(results[0], expected[1][0])
    for got, wanted in zip(results, expected[1], strict=True):
        assert lb.compare(got.detach(), wanted.detach()).rel_l2_error < 1e-2
    assert (p.layer_calls, p.layer_eager) == (
        dict.fromkeys(p.layer_calls, 3) | {"gdn_decode_step": 0},
        {},
    )


@pytest.mark.slow
@torch.no_grad()
def test_a_kda_layer_that_stays_eager_is_compiled_whole():
    torch.compiler.reset()
    layer, x = gdn_layer(qwen(family="kimi_linear")), torch.randn(1, 3, 64).bfloat16()
    cache = transformers.DynamicCache(config=qwen(family="kimi_linear").config)
    layer(x, cache_params=cache)
    expected = layer(x[:, :1], cache_params=copy.deepcopy(cache))
    with lb.patch(layer):
        compiled = torch.compile(layer, fullgraph=True, backend="eager")
        lb.assert_bit_equal(compiled(x[:, :1], cache_params=cache), expected)


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_replays_the_step():
    model = qwen("cuda", linear_key_head_dim=128, linear_value_head_dim=128)
    layer, x = gdn_layer(model), torch.randn(2, 5, 64).to("cuda", torch.bfloat16)
    caches = [transformers.DynamicCache(config=model.config) for _ in range(2)]
    token = x[:, :1]
    expected = [layer(y, cache_params=caches[0]) for y in (x, *[token] * 4)]
    with lb.patch(layer) as p:
        actual = [layer(y, cache_params=caches[1]) for y in (x, token, token)]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = layer(token, cache_params=caches[1])
    for _ in range(2):
        graph.replay()
        actual.append(out.clone())
    lb.assert_bit_equal(actual, expected)
    assert p.layer_calls["gdn_decode_step"] == 2


@pytest.mark.slow
@torch.no_grad()
def test_an_exported_program_holds_nothing_of_the_patch():
    model = qwen()
    x, tables = torch.randn(2, 5, 64).bfloat16(), torch.randn(2, 2, 5, 8).bfloat16().unbind()
    layer = model.model.layers[1].self_attn
    expected = layer(x, tables, None)[0]
    with lb.patch(layer, profile=HOPPER) as p:
        program = torch.export.export(layer, (x, tables, None), strict=True)
    assert "ops.lastbit" not in str(program.graph)
    lb.assert_bit_equal(program.module()(x, tables, None)[0], expected)
    assert "exported program" in layer_reasons(p)


def test_undoing_and_copying_leave_hfs_classes():
    model = qwen()
    expected, classes = decoded(model), [type(x) for x in model.modules()]
    with lb.patch(model, profile=HOPPER) as p:
        held, copied = gdn_layer(model).forward, copy.deepcopy(model)
    for each in (model, copied):
        assert [type(x) for x in each.modules()] == classes
    gdn_layer(model).forward = held
    lb.assert_bit_equal(decoded(model), expected)
    assert not any(p.layer_calls.values())


def edited(monkeypatch, tmp_path, model, owner, old, new):
    """Gives the model a function or method of a release that nobody has seen."""
    name, _, method = owner.partition(".")
    source = inspect.getsource(body_of(getattr(modeling, name)))
    assert old in source
    file = tmp_path / "modeling_unseen.py"
    file.write_text("from __future__ import annotations\n" + source.replace(old, new))
    spec = importlib.util.spec_from_file_location("modeling_unseen", file)
    module = importlib.util.module_from_spec(spec)
    vars(module).update({k: x for k, x in vars(modeling).items() if not k.startswith("__")})
    spec.loader.exec_module(module)
    if not method:
        monkeypatch.setattr(modeling, name, getattr(module, name))
    for each in model.modules():
        if type(each) is getattr(modeling, name):
            each.__class__ = getattr(module, name)


LAYER, NORM = "Qwen3_5GatedDeltaNet.forward", "Qwen3_5RMSNormGated.forward"
BETA = "beta = b.sigmoid()"
CACHING = "# Update cache"
NOT_OURS = "its arithmetic is none that lastbit's"


@pytest.mark.parametrize(
    ("owner", "old", "new", "op", "reason"),
    [
        (LAYER, BETA, "beta = b.float().sigmoid().to(b.dtype) * 0.9", "gdn_gates", "its gates"),
        (LAYER, BETA, f"{BETA}; z = z * beta[..., None]", "gdn_gates", "beta is needed without g"),
        (
            LAYER,
            CACHING,
            "core_attn_out = core_attn_out + g[..., None].to(z)",
            "gdn_decode_step",
            "",
        ),
        (
            LAYER,
            "return output",
            "return output + last_recurrent_state.mean()",
            "gdn_decode_step",
            "",
        ),
        (LAYER, BETA, f"{BETA}; b.mul_(2)", "gdn_gates", "cannot be followed past `b.mul_(2)`"),
        (LAYER, CACHING, "core_attn_out = core_attn_out + value", "gdn_decode_step", ""),
        (LAYER, CACHING, "z = z + query.flatten(2).sum()", "gdn_decode_step", ""),
        (LAYER, CACHING, "z = z * last_recurrent_state.mean().to(z)", "gdn_decode_step", ""),
        (LAYER, BETA, f"{BETA}; query, key = key, query", "gdn_decode_step", ""),
        (LAYER, "query, key, value = torch", "key, query, value = torch", "gdn_decode_step", ""),
        (NORM, "gate.to(torch.float32)", "gate.float().clamp(max=10)", "gated_rms_norm", NOT_OURS),
        (NORM, "self.variance_epsilon)", "2 * self.variance_epsilon)", "gated_rms_norm", NOT_OURS),
        ("Qwen3_5RMSNorm.forward", "1.0 + self", "0.5 + self", "norm_rope", NOT_OURS),
        ("causal_conv1d_update", "(out)", "(out.float() / 3)", "gdn_decode_step", NOT_OURS),
    ],
)
def test_code_that_nobody_has_seen(monkeypatch, tmp_path, device, owner, old, new, op, reason):
    model = qwen(device)
    edited(monkeypatch, tmp_path, model, owner, old, new)
    expected = decoded(model)
    with lb.patch(model, profile=HOPPER) as p:
        actual = decoded(model)
    assert (p.layer_calls[op], p.calls) == (0, {"rope": 3, "gated_delta_rule": 3})
    assert reason in layer_reasons(p)
    if device == "cuda":
        lb.assert_bit_equal(actual, expected)
    for got, wanted in zip(actual, expected, strict=True):
        assert lb.compare(got, wanted).rel_l2_error < 0.01


def test_source_that_is_not_the_running_code_is_not_used(monkeypatch, tmp_path):
    model = qwen()
    edited(monkeypatch, tmp_path, model, LAYER, BETA, "beta = b.tanh()")
    file = tmp_path / "modeling_unseen.py"
    file.write_text(file.read_text().replace("b.tanh()", "b.sigmoid()"))
    with lb.patch(model, profile=HOPPER) as p:
        logits(model)
    assert "is not the code that runs" in layer_reasons(p)
    assert (p.layer_calls["gdn_gates"], p.calls["gated_delta_rule"]) == (0, 1)
    with pytest.raises(NotImplementedError, match="is not the code that runs"):
        lb.patch(model, rule="recurrent")


def test_an_epsilon_that_changes_after_the_self_test(device):
    model = qwen(device)
    with lb.patch(model, profile=HOPPER) as p:
        before = decoded(model)
        gdn_layer(model).norm.variance_epsilon = model.model.layers[1].self_attn.k_norm.eps = 1.0
        after = decoded(model)
    assert lb.compare(after[2], before[2]).rel_l2_error > 0.1
    assert lb.compare(after[2], decoded(model)[2]).rel_l2_error < 0.01
    assert "has changed since it was patched" in layer_reasons(p)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ONE_PREFILL_TWO_STEPS)
def test_a_kernel_that_is_one_bit_off_fails_the_self_test(monkeypatch, op):
    model, kernel = qwen("cuda"), getattr(_core, op)

    def wrong(*args):
        results = kernel(*args)
        first = results[0][(0,) * results[0].ndim]
        first.copy_(torch.nextafter(first, first.new_tensor(1e9)))
        return results

    expected = decoded(model)
    monkeypatch.setattr(_core, op, wrong)
    with lb.patch(model) as p:
        lb.assert_bit_equal(decoded(model), expected)
    assert p.layer_calls[op] == 0
    assert "in the self-test" in layer_reasons(p)
