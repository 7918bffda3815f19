"""`lb.patch(model, rule="recurrent")`: a token has one result, however it is computed."""

import copy
from itertools import pairwise

import pytest
import torch
import transformers
from torch.nn import functional

import lastbit as lb
from small_models import build, decoded, gdn_layer, logits, trained

pytest.importorskip("transformers", minversion="5.17")

TOKENS = 70


class Pick(torch.nn.Module):
    """In place of a projection, whose bits would depend on the batch."""

    def __init__(self, linear):
        super().__init__()
        self.index = torch.randint(linear.in_features, (linear.out_features,))

    def forward(self, x):
        return x.index_select(-1, self.index.to(x.device))


def stretch_of(model):
    """The GDN layer, with parameters that are all different and projections that only copy."""
    layer = gdn_layer(model)
    for module in list(layer.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, torch.nn.Linear):
                last = name in ("out_proj", "o_proj")
                setattr(module, name, torch.nn.Identity() if last else Pick(child))
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 0.3 * torch.randn(parameter.shape).to(parameter)
    return layer


@torch.no_grad()
def served(model, layer, x, cuts):
    cache = transformers.DynamicCache(config=model.config)
    spans = pairwise((0, *cuts, x.shape[1]))
    return torch.cat([layer(x[:, start:end], cache_params=cache) for start, end in spans], 1)


@pytest.mark.parametrize(
    ("family", "dtype", "size"),
    [
        ("qwen3_5_text", torch.bfloat16, 128),
        ("qwen3_5_text", torch.float32, 64),
        ("qwen3_next", torch.float16, 64),
        ("olmo_hybrid", torch.bfloat16, 96),
        ("kimi_linear", torch.float32, 128),
    ],
)
def test_a_token_has_one_result(device, family, dtype, size):
    sizes = ("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim")
    model = build(family, device, dtype, **dict.fromkeys(sizes, size))
    layer, x = stretch_of(model), torch.randn(3, TOKENS, 64).to(device, dtype)
    with lb.patch(layer, rule="recurrent") as p:
        with torch.set_grad_enabled(family != "kimi_linear"):
            training = layer.train()(x)
        assert training.requires_grad == (family != "kimi_linear")
        assert training.isfinite().all()
        training = training.detach()
        layer.eval()
        for rows, cuts in (
            ([0, 1, 2], []),
            ([1], [1, 2, 5, 64, 65, 68, 69]),
            ([2, 0], [3, 4, 33]),
            ([2], range(1, TOKENS)),
        ):
            lb.assert_bit_equal(served(model, layer, x[rows], cuts), training[rows])
        if family != "kimi_linear":  # decode while autograd records, which takes the four ops
            cache = transformers.DynamicCache(config=model.config)
            steps = [layer(x[:, i : i + 1], cache_params=cache).detach() for i in range(6)]
            lb.assert_bit_equal(torch.cat(steps, 1), training[:, :6])
    assert (p.eager, p.layer_eager) == ({}, {})
    # A cache's first step is not in one launch.
    assert p.layer_calls["gdn_decode_step"] == 3 + TOKENS - 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_cpu_and_a_gpu_give_the_same_bits(dtype):
    layer, x = stretch_of(build("qwen3_5_text", dtype=dtype)), torch.randn(2, TOKENS, 64).to(dtype)
    on_gpu = copy.deepcopy(layer).cuda()
    with lb.patch(layer, rule="recurrent"), lb.patch(on_gpu, rule="recurrent"):
        lb.assert_bit_equal(on_gpu(x.cuda()).detach().cpu(), layer(x).detach())


def test_hooks_and_a_compiled_trainer_change_no_bit(device):
    torch.compiler.reset()
    model = build("qwen3_5_text", device)
    layer, x = stretch_of(model), torch.randn(2, 9, 64).to(device, torch.bfloat16)
    with lb.patch(layer, rule="recurrent"):
        training = torch.compile(layer, fullgraph=True, backend="aot_eager")(x).detach()
        layer.norm.register_forward_hook(lambda *_: None)
        lb.assert_bit_equal(served(model, layer, x, [6, 7, 8]), training)


class OracleRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *arrays):
        ctx.save_for_backward(*arrays)
        return lb.oracle.gated_delta_rule(*arrays, use_qk_l2norm_in_kernel=True)[0]

    @staticmethod
    def backward(ctx, grad):
        found = lb.oracle.gated_delta_rule_backward(
            *ctx.saved_tensors, grad, use_qk_l2norm_in_kernel=True
        )
        return tuple(found[:5])


def true_stretch(layer, x):
    """Qwen3.5's, from its definition: the oracle's rule, and FP64 around it."""
    mixed = functional.silu(layer.conv1d(layer.in_proj_qkv(x).mT)[..., : x.shape[1]]).mT
    q, k, v = mixed.unflatten(2, (-1, 64)).split([2, 2, 4], 2)
    g = -layer.A_log.exp() * (layer.in_proj_a(x) + layer.dt_bias).exp().log1p()
    out = OracleRule.apply(q, k, v, g, layer.in_proj_b(x).sigmoid())
    normed = functional.rms_norm(out, (64,), layer.norm.weight, 1e-6).flatten(2)
    return normed * functional.silu(layer.in_proj_z(x))


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 2e-5), (torch.bfloat16, 2e-2)])
def test_the_gradients_are_near_the_oracles(device, dtype, limit):
    layer = stretch_of(build("qwen3_5_text", device, dtype))
    x, upstream = (torch.randn(2, 150, size).to(device, dtype) for size in (64, 256))

    def gradients(layer, run, x):
        leaves = [x.clone().requires_grad_(), *layer.parameters()]
        return torch.autograd.grad(run(leaves[0]), leaves, upstream.to(x))

    wide = copy.deepcopy(layer).to("cpu", torch.float64)
    true = gradients(wide, lambda x: true_stretch(wide, x), x.cpu().double())

    def worst_error():
        pairs = zip(gradients(layer, layer, x), true, strict=True)
        return max(lb.compare(got.cpu(), wanted).rel_l2_error for got, wanted in pairs)

    with lb.patch(layer, rule="recurrent"):
        ours = worst_error()
    print(f"\n{device}, {dtype}: patched {ours:.2g}, eager {worst_error():.2g}")
    assert ours < limit


def test_what_cannot_be_served_raises():
    model = build("kimi_linear")
    with lb.patch(model, rule="recurrent"):
        with pytest.raises(NotImplementedError, match="each channel has no gradients"):
            trained(model)
        gdn_layer(model).forget_gate.register_forward_hook(lambda *_: None)
        with pytest.raises(NotImplementedError, match="the module that makes g has hooks"):
            logits(model)
    model = build("qwen3_5_text", hidden_act="gelu")
    with lb.patch(model, rule="recurrent"), pytest.raises(NotImplementedError, match="not silu"):
        decoded(model)


@pytest.mark.parametrize("options", [{"rule": "recurrent"}, {"plan": {"state": "bfloat16"}}])
def test_a_layer_that_cannot_be_reached_is_refused_at_once(options):
    model = build("qwen3_5_text")
    layer = gdn_layer(model)
    layer.forward = lambda *args, **keywords: type(layer).forward(layer, *args, **keywords)
    with pytest.raises(NotImplementedError, match="something else has replaced it"):
        lb.patch(model, **options)
    lb.patch(model).undo()
