"""`lb.patch`: whom it touches, how it is undone, and RoPE's swap."""

import copy
import functools
import pickle
import threading

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import lastbit as lb
from lastbit import _core
from small_models import DEVICES, build, decoded, logits, reasons, tokens, trained

FAMILIES = "llama qwen3 olmo2 cohere glm gptj gpt_neox gpt_oss gemma3_text deepseek_v3 roformer"


@pytest.fixture
def llama():
    return build("llama")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES.split())
def test_no_bit_changes_in_decoding_or_training(family, device):
    model = build(family, device, attn_implementation="eager")
    expected = decoded(model), trained(model)
    with lb.patch(model) as p:
        lb.assert_bit_equal((decoded(model), trained(model)), expected)
    assert p.eager == {}
    assert p.calls["rope"] == 8 * (2 if family in ("gptj", "roformer") else 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_autocast(family, dtype, device):
    model = build(family, device, torch.float32)
    with torch.autocast(device, dtype):
        # Training comes first: old torch would reuse the weights that it cast under no_grad.
        expected = trained(model), decoded(model)
        with lb.patch(model) as p:
            lb.assert_bit_equal((trained(model), decoded(model)), expected)
    assert (p.calls["rope"], p.eager) == (8, {})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, device):
    model = build("llama", device).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    expected = trained(model)
    with lb.patch(model) as p:
        lb.assert_bit_equal(trained(model), expected)
    assert (p.calls["rope"], p.eager) == (4, {})


@pytest.mark.parametrize("trainable", ["q_proj", "k_proj"])
def test_only_one_of_q_and_k_needs_a_gradient(llama, trainable):
    llama.requires_grad_(False)
    getattr(llama.model.layers[0].self_attn, trainable).requires_grad_()
    expected = trained(llama)
    with lb.patch(llama) as p:
        lb.assert_bit_equal(trained(llama), expected)
    assert (p.calls["rope"], p.eager) == (2, {})


def test_generate_under_inference_mode_leaves_the_random_stream_alone(llama):
    def sample():
        torch.manual_seed(1)
        with torch.inference_mode():
            return llama.generate(tokens(llama), do_sample=True, min_new_tokens=4, max_new_tokens=4)

    expected = sample()
    with lb.patch(llama) as p:
        assert torch.equal(sample(), expected)
    assert p.calls == {"rope": 8, "gated_delta_rule": 0}


def test_other_models_and_the_module_are_untouched(llama):
    other, before = build("llama"), dict(vars(modeling_llama))
    with lb.patch(llama) as p:
        assert vars(modeling_llama) == before
        copies = [copy.deepcopy(llama), pickle.loads(pickle.dumps(llama))]
        for model in (other, build("llama"), *copies):
            assert type(model.model.layers[0].self_attn) is modeling_llama.LlamaAttention
            lb.assert_bit_equal(logits(model), logits(other))
        assert p.calls["rope"] == 0


def test_two_patched_models_in_two_threads_keep_their_own_counts():
    models = [build("llama"), build("llama")]
    with lb.patch(models[0]) as first, lb.patch(models[1]) as second:
        runs = zip(models, (1, 3), strict=True)
        threads = [threading.Thread(target=decoded, args=(m, 9, steps)) for m, steps in runs]
        for action in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                action(thread)
    assert (first.calls["rope"], second.calls["rope"]) == (4, 8)


def test_it_can_be_left_on_undone_and_made_again(llama):
    before = [(type(layer), dict(vars(layer)).keys()) for layer in llama.modules()]
    for _ in range(2):
        p = lb.patch(llama)
        logits(llama)
        with pytest.raises(ValueError, match="model: got one that is patched already"):
            lb.patch(llama.model)
        p.undo()
        p.undo()
        logits(llama)
        assert p.calls["rope"] == 2
        assert [(type(layer), vars(layer).keys()) for layer in llama.modules()] == before


def test_an_error_in_the_block_undoes_it(llama):
    with pytest.raises(KeyError), lb.patch(llama):
        raise KeyError
    assert type(llama.model.layers[0].self_attn) is modeling_llama.LlamaAttention


def test_a_class_derived_later_is_kept_and_goes_back_to_eager(llama):
    layer = llama.model.layers[0].self_attn
    with lb.patch(llama) as p:
        layer.__class__ = sharded = type("Sharded", (type(layer),), {})
    logits(llama)
    assert (type(layer), p.calls["rope"]) == (sharded, 0)


def test_a_hook_that_keeps_the_old_forward_on_the_layer(llama):
    """As accelerate's does."""
    layer = llama.model.layers[0].self_attn
    layer._old_forward = original = layer.forward
    layer.forward = functools.partial(lambda m, *a, **k: m._old_forward(*a, **k), layer)
    with lb.patch(llama) as p:
        logits(llama)
    assert (p.calls["rope"], p.eager, layer._old_forward) == (2, {}, original)


def test_a_forward_that_cannot_be_reached_is_named(llama):
    first, second = (layer.self_attn for layer in llama.model.layers)
    first.forward = functools.partial(first.forward)

    class Logged(modeling_llama.LlamaAttention):
        def forward(self, *args, **keywords):
            return super().forward(*args, **keywords)

    second.__class__ = Logged
    with lb.patch(llama) as p:
        logits(llama)
    assert p.calls["rope"] == 0
    assert p.eager == {
        "llama.LlamaAttention.forward": [
            "something else has replaced it on the layer",
            "Logged overrides it",
        ]
    }


def test_a_function_that_is_reached_through_a_helper():
    """Gemma 4's vision tower rotates each axis's block of lanes by itself."""
    gemma = pytest.importorskip("transformers.models.gemma4.modeling_gemma4")
    config = transformers.Gemma4VisionConfig(
        hidden_size=32, head_dim=16, num_attention_heads=2, num_key_value_heads=2
    )
    layer = gemma.Gemma4VisionAttention(config, 0)
    x, positions = torch.randn(1, 5, 32), torch.arange(10).view(1, 5, 2)
    tables = gemma.Gemma4VisionRotaryEmbedding(config)(x, positions)
    expected = layer(x, tables, position_ids=positions)[0]
    with lb.patch(layer) as p:
        lb.assert_bit_equal(layer(x, tables, position_ids=positions)[0], expected)
    assert (p.calls["rope"], p.eager) == (4, {})


def test_a_rotation_that_is_a_method_of_the_layer():
    from transformers.models.wav2vec2_conformer import modeling_wav2vec2_conformer as conformer

    config = transformers.Wav2Vec2ConformerConfig(
        hidden_size=32, num_attention_heads=2, position_embeddings_type="rotary"
    )
    layer, x = conformer.Wav2Vec2ConformerSelfAttention(config).eval(), torch.randn(3, 5, 32)
    table = torch.randn(2, 5, 1, 1, 16)

    def run():
        y = layer(x.requires_grad_(), relative_position_embeddings=table)[0]
        return y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

    expected = run()
    with lb.patch(layer) as p:
        lb.assert_bit_equal(run(), expected)
    assert (p.calls["rope"], p.eager) == (1, {})


def test_a_function_that_the_kernels_package_has_made_a_module(monkeypatch, llama):
    func = modeling_llama.apply_rotary_pos_emb

    class Func(torch.nn.Module):
        kernel_layer_name = "rotary_pos_emb"

        def forward(self, *args, **keywords):
            return func(*args, **keywords)

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", Func())
    expected = logits(llama)
    with lb.patch(llama) as p:
        lb.assert_bit_equal(logits(llama), expected)
    assert (p.calls["rope"], p.eager) == (2, {})


def test_bad_arguments_and_nothing_to_swap(llama):
    with pytest.raises(TypeError, match="model: got str, wanted a torch module"):
        lb.patch("llama")
    with pytest.raises(TypeError, match="gpu_bits: got 'yes', wanted True or False"):
        lb.patch(llama, gpu_bits="yes")
    with pytest.warns(UserWarning, match="changed nothing"):
        lb.patch(torch.nn.Linear(2, 2))


def in_float64(body, q, k, cos, sin):
    return tuple(y.to(q.dtype) for y in body(q.double(), k.double(), cos.double(), sin.double()))


def without_negative_zeros(body, q, k, cos, sin):
    return tuple(y + 0.0 for y in body(q, k, cos, sin))


def with_another_gradient(body, q, k, cos, sin):
    q = q.view_as(q)
    q.register_hook(lambda grad: grad * (1 + 2**-23))
    return body(q, k, cos, sin)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (in_float64, "no recipe has its roundings"),
        (without_negative_zeros, "no recipe has its roundings and its signs of zero"),
        (with_another_gradient, "no recipe has its gradient's roundings"),
        (lambda body, q, k, cos, sin: (q, k), "no recipe pairs lanes"),
    ],
)
def test_a_live_body_with_other_bits_stays_eager(monkeypatch, change, reason):
    body, model = modeling_llama.apply_rotary_pos_emb, build("llama", dtype=torch.float32)
    changed = lambda q, k, cos, sin: change(body, q, k, cos, sin)  # noqa: E731
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", changed)
    expected = trained(model)
    with lb.patch(model) as p:
        lb.assert_bit_equal(trained(model), expected)
    assert p.calls["rope"] == 0
    assert reason in reasons(p)
    assert f"stays eager: {reason}" in str(p)


def test_a_kernel_that_writes_zeros_fails_the_self_test(monkeypatch, llama):
    expected = logits(llama)
    monkeypatch.setattr(
        _core, "rope_into", lambda *args: [y.zero_() for y in args[-1] if y is not None]
    )
    with lb.patch(llama) as p:
        lb.assert_bit_equal(logits(llama), expected)
    assert (p.calls["rope"], len(p.eager)) == (0, 1)


def test_a_failed_launch_is_remembered_but_lack_of_memory_is_not(monkeypatch, llama):
    expected, errors = logits(llama), [RuntimeError("no kernel image"), torch.OutOfMemoryError()]

    def launch(*_):
        raise errors.pop()

    with lb.patch(llama) as p:
        logits(llama)
        monkeypatch.setattr(_core, "rope_into", launch)
        with pytest.raises(torch.OutOfMemoryError):
            logits(llama)
        for _ in range(2):  # a third launch would find no error to raise
            lb.assert_bit_equal(logits(llama), expected)
    assert p.calls["rope"] == 2
    assert reasons(p) == "a launch failed, and is not tried again: no kernel image"


def test_what_the_kernel_cannot_do_stays_eager(llama):
    layer = llama.model.layers[0].self_attn
    x = torch.randn(2, 5, 64).bfloat16()
    cos, sin = torch.randn(2, 2, 5, 16).bfloat16()

    def run(x, cos=cos):
        return layer(x, position_embeddings=(cos.to(x), sin.to(x)), attention_mask=None)[0]

    layer.config._attn_implementation = "eager"
    runs = {
        "tables need a gradient": lambda: torch.autograd.grad(
            run(x, c := cos.clone().requires_grad_()).sum(), c
        ),
        "torch.func transform": lambda: torch.func.vmap(run)(x[None]),
        "dispatch mode": lambda: torch.fx.experimental.proxy_tensor.make_fx(lambda x: run(x))(x)(
            -x
        ),
        "q is of torch.float64": lambda: layer.double() and run(x.double()),
    }
    for reason, call in runs.items():
        expected = call()
        with lb.patch(llama) as p:
            lb.assert_bit_equal(call(), expected)
        assert p.calls["rope"] == 0
        assert reason in reasons(p)


@pytest.mark.parametrize("device", DEVICES)
def test_compile_sees_the_patch_and_its_undoing(device):
    torch.compiler.reset()
    model = build("qwen3", device, num_hidden_layers=1, attn_implementation="eager")
    model.model.layers[0].self_attn.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    expected = logits(model, 9), logits(model, 12)
    with lb.patch(model) as p:
        lb.assert_bit_equal(logits(model, 9), expected[0])
        with torch.compiler.set_stance("fail_on_recompile"):
            lb.assert_bit_equal(logits(model, 12), expected[1])
    logits(model)
    assert (p.calls["rope"], p.eager) == (2, {})


def test_training_under_compile_and_autocast():
    torch.compiler.reset()
    model = build("llama", dtype=torch.float32, num_hidden_layers=1)
    model.model.layers[0].self_attn.compile(fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu"):
        expected = trained(model)
        with lb.patch(model) as p:
            lb.assert_bit_equal(trained(model), expected)
    assert (p.calls["rope"], p.eager) == (1, {})


def test_a_launch_that_fails_inside_a_graph_raises_once(monkeypatch, llama):
    def launch(*_):
        raise RuntimeError("no kernel image")

    torch.compiler.reset()
    expected = logits(llama)
    llama.model.layers[0].self_attn.compile(fullgraph=True, backend="eager")
    with lb.patch(llama) as p:
        logits(llama)
        monkeypatch.setattr(_core, "rope_into", launch)
        with pytest.raises(Exception, match="not tried again: no kernel image"):
            logits(llama)
        lb.assert_bit_equal(logits(llama), expected)
    assert p.calls["rope"] == 2


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_nothing_of_the_patch(llama, strict):
    layer, (cos, sin) = llama.model.layers[0].self_attn, torch.randn(2, 2, 5, 16).bfloat16()
    with lb.patch(layer) as p:
        arguments = (torch.randn(2, 5, 64).bfloat16(), (cos, sin), None)
        assert "ops.lastbit" not in str(torch.export.export(layer, arguments, strict=strict).graph)
    assert "exported program" in reasons(p)


def test_a_second_derivative_is_an_error():
    model = build("llama", attn_implementation="eager")
    weight = model.model.layers[0].self_attn.q_proj.weight
    with lb.patch(model):
        (grad,) = torch.autograd.grad(model(tokens(model)).logits.sum(), weight, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_kernel():
    layer = build("llama", "cuda").model.layers[0].self_attn
    x, cos, sin = (torch.randn(2, 5, n, device="cuda").bfloat16() for n in (64, 16, 16))
    run = torch.no_grad()(lambda: layer(x, position_embeddings=(cos, sin), attention_mask=None)[0])
    expected = run()
    for warm, calls in ((False, 0), (True, 2)):
        with lb.patch(layer) as p:
            if warm:
                run()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                actual = run()
        graph.replay()
        lb.assert_bit_equal(actual, expected)
        assert p.calls["rope"] == calls
        assert ("being captured" in reasons(p)) != warm
