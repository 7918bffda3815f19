"""The decode step, held to the four ops that it is made of. On a GPU most cases are one kernel."""

import pytest
import torch
from torch.nn.functional import silu

import lastbit as lb

GATE_OPTIONS = ("softplus", "lower_bound", "beta_factor")
NORM_OPTIONS = ("eps", "activation", "rounding")
VLLM = {"state_layout": "vk", "state_dtype": "bfloat16", "padding_slot": 0}
KIMI = {"softplus": "log", "activation": "sigmoid", "rounding": "wide", "eps": 1e-5}


def make(
    device="cpu",
    dtype=torch.bfloat16,
    weight_dtype=None,
    conv_dtype=None,
    group=2,
    size=128,
    width=4,
    kept=4,
    bias=False,
    channel_gates=False,
    **options,
):
    generator = torch.Generator().manual_seed(group)

    def normal(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(device, dtype)

    batch, key_heads, heads = 3, 2, 2 * group
    slots = 6 if "state_indices" in options else batch
    channels = (2 * key_heads + heads) * size
    gates = (heads, size) if channel_gates else (heads,)
    state_dtype = getattr(torch, options.get("state_dtype", "float32"))
    return options | {
        "x": normal(batch, 2 * channels)[:, :channels],  # a slice of the projection, as in a layer
        "a": normal(batch, *gates),
        "b": normal(batch, heads),
        "z": normal(batch, heads, size),
        "conv_state": normal(slots, kept, channels).mT
        if kept == 3
        else normal(slots, channels, kept),
        "state": normal(slots, heads, size, size, dtype=state_dtype),
        "conv_weight": normal(channels, width, dtype=conv_dtype or dtype),
        "conv_bias": normal(channels, dtype=conv_dtype or dtype) if bias else None,
        "A_log": normal(heads, dtype=weight_dtype or dtype),
        "dt_bias": normal(*gates, dtype=weight_dtype or dtype).flatten(),
        "norm_weight": normal(size, dtype=weight_dtype or dtype),
    }


def separately(case):
    def given(*names):
        return {name: case[name] for name in names if name in case}

    batch, heads, size = case["z"].shape
    pool = given("state_indices", "padding_slot")
    mixed = lb.causal_conv1d_update(
        case["x"][..., None], case["conv_state"], case["conv_weight"], case["conv_bias"], **pool
    )
    q, k, v = mixed.reshape(batch, 1, -1, size).split([2, 2, heads], dim=2)
    g, beta = lb.gdn_gates(*given("a", "b", "A_log", "dt_bias").values(), **given(*GATE_OPTIONS))
    out, _ = lb.recurrent_gated_delta_rule(
        *(q, k, v, g[:, None], beta[:, None], case["state"]),
        use_qk_l2norm_in_kernel=True,
        inplace_state=True,
        **pool | given("scale", "state_layout", "state_dtype"),
    )
    return lb.gated_rms_norm(out[:, 0], case["z"], case["norm_weight"], **given(*NORM_OPTIONS))


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"group": 1, "dtype": torch.float32, "bias": True, "scale": 0.3},
        {"group": 3, "dtype": torch.float16, "bias": True, "beta_factor": 2.0},
        {"group": 4, "weight_dtype": torch.float32, "state_indices": [5, -1, 0]},
        {"group": 8, "dtype": torch.float32, "weight_dtype": torch.bfloat16},
        {"kept": 3, "state_indices": [4, 0, 1], **VLLM},
        {"state_indices": [4, 0, 1], "state_layout": "vk"},
        {"state_indices": [4, 0, 1], "state_dtype": "float16"},
        {"group": 1, "channel_gates": True, **KIMI},
        {"channel_gates": True, "state_indices": [4, 0, 1], **VLLM},
        {"channel_gates": True, "lower_bound": -5.0},
        # A head is split between two blocks only if its key head has at most 4.
        {"group": 5, "kept": 3, "state_indices": [4, 0, 1], **VLLM},
        {"group": 5, "channel_gates": True, "bias": True, "state_indices": [2, 3, -1]},
        # These take the separate ops on a GPU too.
        {"size": 64, "channel_gates": True, "state_indices": [4, 0, 1], **VLLM},
        {"conv_dtype": torch.float32},
        {"width": 2},
        {"kept": 6},
        {"group": 9},
    ],
    ids=str,
)
def test_two_steps_have_the_bits_of_the_separate_ops(keywords, device):
    ours, theirs = make(device, **keywords), make(**keywords)
    for _ in range(2):
        lb.assert_bit_equal(
            (lb.gdn_decode_step(**ours), ours["conv_state"], ours["state"]),
            (separately(theirs), theirs["conv_state"], theirs["state"]),
        )


@pytest.mark.parametrize("channel_gates", [False, True])
def test_the_oracle_follows_the_definition(channel_gates):
    sizes = {"batch": 2, "heads": 4, "key_heads": 2, "head_size": 64, "with_bias": True}
    case = lb.cases.to_torch(lb.cases.gdn_decode_step(**sizes, channel_gates=channel_gates))
    x, a, b, z, past, state, taps, a_log, dt_bias, weight, bias = (
        x.double() for x in case.values()
    )
    mixed = silu((torch.cat([past[..., 1:], x[..., None]], -1) * taps).sum(-1) + bias)
    q, k, v = mixed.view(2, 8, 64).split([2, 2, 4], dim=1)
    q, k = (y / (y.square().sum(-1, True) + 1e-6).sqrt() for y in (q, k))
    q, k = (y.repeat_interleave(2, dim=1)[..., None] for y in (q, k))
    g = -a_log.exp()[:, None] * (a.view(2, 4, -1) + dt_bias.view(4, -1)).exp().log1p()
    state = state * g.exp()[..., None]
    state = state + k * (b.sigmoid()[..., None] * (v - (state * k).sum(-2)))[..., None, :]
    out = (state * q).sum(-2) / 8
    out = weight * out / (out.square().mean(-1, True) + 1e-6).sqrt() * silu(z)
    torch.testing.assert_close(
        lb.oracle.gdn_decode_step(**case), (out, state), rtol=1e-12, atol=1e-14
    )
    assert lb.compare(lb.gdn_decode_step(**case), out).rel_l2_error < 0.02


def test_the_oracle_names_an_x_that_does_not_fit_the_state():
    case = lb.cases.gdn_decode_step(head_size=8)
    with pytest.raises(ValueError, match=r"x: got shape \[1, 96\], wanted \[B, 2 Hk K"):
        lb.oracle.gdn_decode_step(**case | {"state": case["state"][:, :3]})
    with pytest.raises(ValueError, match="state: got 3 axes, wanted 4"):
        lb.oracle.gdn_decode_step(**case | {"state": case["state"][0]})


@pytest.mark.gpu
def test_on_a_gpu_a_slot_past_the_pool_gives_nan_and_changes_nothing():
    case, before = (make("cuda", state_indices=[6, -1, -1]) for _ in range(2))
    out = lb.gdn_decode_step(**case)
    assert out[0].isnan().all()
    assert not out[1:].any()
    lb.assert_bit_equal(
        (case["conv_state"], case["state"]), (before["conv_state"], before["state"])
    )


def test_a_warning_that_is_an_error_comes_before_a_state_is_touched(device):
    case, before = make(device, size=32), make(device, size=32)
    with pytest.raises(lb.ParityWarning, match="head sizes other than"):
        lb.gdn_decode_step(**case)
    lb.assert_bit_equal(
        (case["conv_state"], case["state"]), (before["conv_state"], before["state"])
    )


def test_it_compiles_and_still_updates_the_states(device):
    compiled = torch.compile(lb.gdn_decode_step, backend="aot_eager", fullgraph=True)
    ours, theirs = make(device), make(device)
    lb.assert_bit_equal(
        (compiled(**ours), ours["conv_state"], ours["state"]),
        (lb.gdn_decode_step(**theirs), theirs["conv_state"], theirs["state"]),
    )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x[:, 1:], "x: got 1023 channels, wanted 2 Hk K"),
        ("a", lambda a: a[:2], "a: got shape"),
        ("z", lambda z: z.flatten(1), "z: got shape"),
        ("norm_weight", lambda w: w[1:], "norm_weight: got shape"),
        ("conv_state", lambda s: s[..., :2], "got 2 past inputs, wanted 3"),
        ("state", lambda s: s.bfloat16(), "state: got bfloat16, wanted float32"),
        ("state_indices", lambda _: [1, 1, 2], "got slot 1 twice"),
        ("state_dtype", lambda _: "bf16", "state_dtype: got 'bf16'"),
        ("eps", lambda _: -1.0, "eps: got -1"),
        ("beta_factor", lambda _: float("inf"), "beta_factor: got inf"),
    ],
)
def test_bad_input_is_refused_before_a_state_is_touched(name, change, message):
    case, before = make(), make()
    with pytest.raises((ValueError, TypeError), match=message):
        lb.gdn_decode_step(**case | {name: change(case.get(name))})
    lb.assert_bit_equal(
        (case["conv_state"], case["state"]), (before["conv_state"], before["state"])
    )
