"""The rest of a layer: the gates, the convolution, the norms, and RoPE from positions."""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F

from . import rope, tables
from .specimen import as_if_dense, specimens_of, through, with_gradient


def gates(slip=None):
    def fn(a, b, log, dt_bias):
        x = (a + dt_bias.to(a.dtype)).float() if slip == "narrow" else a.float() + dt_bias
        if slip == "no bias":
            x = a.float()
        step = F.softplus(x, threshold=5 if slip == "threshold" else 20)
        if slip in ("spelled out", "unguarded"):
            step = (1 + x.exp()).log()
            step = step if slip == "unguarded" else torch.where(x > 20, x, step)
        log = log.to(a.dtype) if slip == "narrow log" else log
        rate = log.float() if slip == "no exp" else log.float().exp()
        if slip == "heads wrap":
            rate = rate[torch.arange(len(rate)) % 32]
        if slip == "spelled out":
            return -rate * step, 0.5 + 0.5 * (b.float() / 2).tanh()
        return -rate * step, b.sigmoid() * (2 if slip == "doubled" else 1)

    return fn


def conv(slip=None, activation=F.silu, padding=-1):
    def one(x, weight, bias, state):
        """One sequence, [C, T], whose state is updated in place."""
        taps, wide = weight.shape[1], x.dtype if slip == "narrow sums" else torch.float32
        before = x.new_zeros(len(x), taps) if state is None or slip == "no history" else state
        joined = torch.cat([before, x], 1)
        window = joined[:, before.shape[1] - taps + 1 :].to(wide)
        weight = (weight.flip(1) if slip == "flipped" else weight).to(wide)
        y = sum(weight[:, j, None] * window[:, j : j + x.shape[1]] for j in range(taps))
        if slip == "block edge" and x.shape[1] > 1024:
            y[:, 1024] = weight[:, -1] * x[:, 1024]
        if state is not None:
            kept = F.pad(x, (taps, 0)) if slip == "short" else torch.cat([state, x], 1)
            if slip == "padded tail" and x.shape[1] > 8:
                kept = F.pad(kept, (0, -x.shape[1] % 8))
            state.copy_(kept[:, -state.shape[1] :])
        return activation(y if bias is None or slip == "no bias" else y + bias[:, None]).to(x.dtype)

    def fn(x, weight, bias=None, state=None, cu_seqlens=None, state_indices=None):
        x = as_if_dense(x) if slip == "dense" else x
        parts = list(x)
        if cu_seqlens is not None and not (slip == "leak" and state is None):
            parts = [x[0, :, i:j] for i, j in pairwise(cu_seqlens.tolist())]
        slots = range(len(parts)) if state_indices is None else state_indices.tolist()
        outs = [
            one(part, weight, bias, None if state is None else state[slot])
            if state_indices is None or slot != padding or slip == "padding"
            else 0 * part
            for part, slot in zip(parts, slots, strict=True)
        ]
        return torch.stack(outs) if cu_seqlens is None else torch.cat(outs, 1)[None]

    return fn


def conv_update(x, weight, state, bias=None):
    """One token, with a state of W inputs."""
    state.copy_(torch.cat([state[..., 1:], x], 2))
    y = (state.float() * weight).sum(2, keepdim=True)
    return F.silu(y if bias is None else y + bias[:, None]).to(x.dtype)


def conv_training(slip=None):
    """It leaves its state alone, and returns the next."""

    def fn(x, weight, bias=None, state=None, cu_seqlens=None):
        if state is None:
            return conv()(x, weight, bias, None, cu_seqlens)
        if slip == "constant history":
            state = with_gradient(state, torch.zeros_like)
        new = state.clone()
        y = conv()(x, weight, bias, new, cu_seqlens)
        if slip == "short call" and x.shape[2] < weight.shape[1] - 1:
            new = with_gradient(new, lambda grad: grad.roll(1, 2))
        return y, new

    return fn


def conv_unseen_update(x, weight, state=None):
    """Autograd sees the state being read, but not its update."""
    new = None if state is None else state.clone()
    y = conv()(x, weight, state=new)
    if state is not None:
        state.data.copy_(new)
    return y


def conv_masked(x, weight, cu_seqlens=None):
    """It multiplies by 0 what lies before a sequence's start, which does not stop a NaN."""
    tokens, taps = x.shape[2], weight.shape[1]
    place, padded = torch.arange(tokens), F.pad(x.float(), (taps, 0))
    if cu_seqlens is not None:
        place = place - cu_seqlens[:-1].repeat_interleave(cu_seqlens.diff())
    earlier = [padded[..., taps - i : taps - i + tokens] * (place >= i) for i in range(taps)]
    return F.silu((torch.stack(earlier[::-1], -1) * weight[:, None]).sum(-1)).to(x.dtype)


def channel_gates(lower_bound=None):
    def fn(a, b, log, dt_bias):
        x, rate = a.float() + dt_bias.view(a.shape[2:]), log.float().exp()[:, None]
        g = lower_bound * (rate * x).sigmoid() if lower_bound else -rate * F.softplus(x)
        return g, b.sigmoid()

    return fn


def backward_of(fn, position, change):
    """`fn`, with the gradient of one of its leading arguments passed through `change`."""

    def changed(*arguments, **options):
        arguments = list(arguments)
        arguments[position] = with_gradient(arguments[position], change)
        return fn(*arguments, **options)

    return changed


def rms(x, eps, slip=None):
    x = x if slip == "narrow squares" else x.float()
    squares = x.square().mean(-1, keepdim=True)
    if slip == "constant root":
        squares = squares.detach()
    elif slip == "sequential":
        squares = x.square().cumsum(-1)[..., -1:] / x.shape[-1]
    elif slip == "padded mean":
        squares = squares * x.shape[-1] / 2 ** (x.shape[-1] - 1).bit_length()
    return x / (squares.sqrt() + eps) if slip == "outside" else x * (squares + eps).rsqrt()


def gated_norm(slip=None, activation=F.silu, default=1e-6):
    def fn(x, gate, weight, eps=default):
        factor = activation(gate.float())
        if slip == "gate first":
            return (rms(x * factor, eps) * weight).to(x.dtype)
        norm = rms(x, eps, slip)
        if slip == "step":
            norm = through(norm, x.dtype)
        return (norm * (weight.float() + (slip == "one plus")) * factor).to(x.dtype)

    return fn


def norm_rope(slip=None, default=1e-6, rotate=rope.eager):
    def fn(q, k, q_weight, k_weight, cos, sin, eps=default):
        weights = (q_weight, q_weight if slip == "one weight" else k_weight)

        def normed(*pair):
            factors = [w.float() + (slip != "plain") for w in weights]
            norms = [through(rms(x, eps), x.dtype) if slip == "step" else rms(x, eps) for x in pair]
            results = [x * w for x, w in zip(norms, factors, strict=True)]
            return results if slip == "wide" else [x.to(q.dtype) for x in results]

        if slip == "rope first":
            return normed(*rope.eager(q, k, cos, sin))
        return [x.to(q.dtype) for x in rotate(*normed(q, k), cos, sin)]

    return fn


def as_complex(q, k, cos, sin):
    """For [B, S, H, D], with neighbours paired and one table entry for each pair."""
    turn = torch.complex(cos.float(), sin.float())[:, :, None]
    pairs = (torch.complex(x[..., ::2].float(), x[..., 1::2].float()) for x in (q, k))
    return [torch.view_as_real(x * turn).flatten(-2) for x in pairs]


def positions(make_tables=None, rotate=rope.eager, dtype=None, change=None):
    def fn(q, k, position_ids, config):
        cos, sin = (make_tables or tables.kernel())(config, position_ids, dtype or q.dtype)
        if change:
            cos, sin = change(cos, sin)
        return [x.to(q.dtype) for x in rotate(q, k, cos, sin)]

    return fn


def slow_pairs_rest(cos, sin):
    resting = torch.arange(cos.shape[-1]) % (cos.shape[-1] // 2) >= 61
    return cos.masked_fill(resting, 1), sin.masked_fill(resting, 0)


def server(slip=None, *, layout="kv", padding=-1, packs=False):
    """The recurrent rule, with a gate for each head or each channel, and a pool of states."""

    def steps(q, k, v, g, beta, state):
        for q_t, k_t, v_t, g_t, beta_t in zip(
            *(x.unbind(1) for x in (q, k, v, g, beta)), strict=True
        ):
            decay = g_t.exp().reshape(*beta_t.shape, -1, 1)
            state = state * (decay.mT if slip == "along values" else decay)
            delta = beta_t[..., None] * (v_t - torch.einsum("bhk,bhkv->bhv", k_t, state))
            state = state + k_t[..., None] * delta[:, :, None]
            yield torch.einsum("bhk,bhkv->bhv", q_t, state), state

    def turned(state):
        return state.mT if layout == "vk" else state

    def store(pool, slots, states):
        used = (slots != padding) | (slip == "padding written")
        states = through(states, torch.bfloat16) if slip == "narrow pool" else states
        pool[slots[used]] = turned(states[used]).to(pool.dtype)

    def rows(tokens, initial, slots, accepted):
        q, k, v, g, beta = tokens
        if initial is None:
            state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3])
        elif slots is None:
            state = turned(initial)
        else:
            own = slots
            if accepted is not None:
                own = slots[torch.arange(len(v)), 0 if slip == "first slot" else accepted - 1]
            state = turned(initial[own.where(own != padding, 0)]).float()
        outs, each = [v[:, :0]], steps(q, k, v, g, beta, state)
        for t, (out, state) in enumerate(each):
            outs.append(out[:, None])
            if accepted is not None:
                store(initial, slots[:, t], state)
        if slots is not None and accepted is None:
            store(initial, slots, state)
        return torch.cat(outs, 1), turned(state)

    def fn(
        q,
        k,
        v,
        g,
        beta,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens=None,
        state_indices=None,
        accepted_tokens=None,
        inplace_state=False,
    ):
        dtype, (q, k, v, beta) = q.dtype, (x.float() for x in (q, k, v, beta))
        if use_qk_l2norm_in_kernel:
            q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
        tokens = (q * k.shape[3] ** -0.5, k, v, g, beta)
        if cu_seqlens is None:
            out, state = rows(tokens, initial_state, state_indices, accepted_tokens)
            return out.to(dtype), state
        if not packs:
            raise NotImplementedError("cu_seqlens")
        results = []
        for n, (start, stop) in enumerate(pairwise(cu_seqlens.tolist())):
            own = [
                x if x is None else x[n : n + 1]
                for x in (initial_state, state_indices, accepted_tokens)
            ]
            own[0] = initial_state if inplace_state else own[0]
            results.append(rows([x[:, start:stop] for x in tokens], *own))
        outs, states = zip(*results, strict=True)
        return torch.cat(outs, 1).to(dtype), torch.cat(states)

    return fn


def raw(make_gates, rule):
    def fn(q, k, v, a, b, A_log, dt_bias, **options):
        if a.ndim > b.ndim:
            A_log, dt_bias = A_log[:, None], dt_bias.view(a.shape[2:])
        return rule(q, k, v, *make_gates(a, b, A_log, dt_bias), **options)

    return fn


of_rule = partial(specimens_of("gated_delta_rule"), sizes=32)
RAW = {"conventions": {"gate": "raw"}}
of_gates, of_conv, of_norm, of_norm_rope, of_positions = map(
    specimens_of, ("gdn_gates", "causal_conv1d", "gated_rms_norm", "norm_rope", "rope_positions")
)
POOLED = {"supports": ("bias", "state", "packing", "state_pool", "empty_sequences", "gradients")}
TRAINED = {"supports": "gradients"}
AS_COMPLEX = {"pairing": "adjacent", "table": "pair", "layout": "bshd"}

SOUND = [
    of_rule("raw-gates", raw(gates(), server()), **RAW),
    of_rule("raw-gates-spelled-out", raw(gates("spelled out"), server()), **RAW),
    of_rule("channel-gates", server(), supports="channel_gates"),
    of_rule("raw-channel-gates", raw(gates(), server()), supports="channel_gates", **RAW),
    of_rule("token-states", server(packs=True), supports=("token_states", "packing")),
    of_rule(
        "as-vllm",
        raw(gates(), server(layout="vk", padding=0)),
        supports=("state_pool", "token_states", "float32_parameters"),
        conventions={
            "gate": "raw",
            "state_layout": "vk",
            "state_dtype": "bfloat16",
            "padding_slot": 0,
        },
    ),
    of_rule(
        "float16-pool",
        server(padding=2**31 - 1),
        supports="state_pool",
        conventions={"state_dtype": "float16", "padding_slot": 2**31 - 1},
    ),
    of_rule(
        "narrow-pool", server(), supports="state_pool", conventions={"state_dtype": "bfloat16"}
    ),
    of_gates("plain", gates(), supports=("float32_parameters", "gradients")),
    of_gates("channels", channel_gates(), supports=("channel_gates", "gradients")),
    of_gates(
        "bounded",
        channel_gates(-5),
        supports=("channel_gates", "gradients"),
        conventions={"lower_bound": -5},
    ),
    of_gates("spelled-out", gates("spelled out")),
    of_gates("doubled", gates("doubled"), conventions={"beta_factor": 2}),
    of_conv("plain", conv(), **POOLED),
    of_conv(
        "narrow-sums",
        conv("narrow sums", padding=0),
        conventions={"state_length": "W-1", "padding_slot": 0},
    ),
    of_conv("training", conv_training(), supports=("gradients", "state_gradients")),
    of_conv("unseen-update", conv_unseen_update),
    of_conv("decode-only", conv_update, max_tokens=1),
    of_norm("wide", gated_norm(), supports=("eps", "float32_weights", "gradients")),
    of_norm("step", gated_norm("step"), **TRAINED),
    of_norm("sequential", gated_norm("sequential")),
    of_norm(
        "sigmoid",
        gated_norm(activation=torch.sigmoid, default=1e-5),
        conventions={"activation": "sigmoid", "epsilon": 1e-5},
    ),
    of_norm_rope("rounded", norm_rope(), supports=("partial_width", "gradients")),
    of_norm_rope("complex", norm_rope(rotate=as_complex), conventions=AS_COMPLEX),
    of_norm_rope("step", norm_rope("step"), supports="float32_weights"),
    of_norm_rope("wide", norm_rope("wide")),
    of_norm_rope("plain-weights", norm_rope("plain"), conventions={"weight": "plain"}),
    of_positions("eager", positions(), supports=("yarn", "mrope_interleaved", "partial_width")),
    of_positions("float32-tables", positions(dtype=torch.float32), **TRAINED),
]

FAULTY = [
    of_rule("raw-undeclared", raw(gates(), server()), "convention"),
    of_rule("raw-no-exp", raw(gates("no exp"), server()), "formula: A_log form", **RAW),
    of_rule("raw-no-dt-bias", raw(gates("no bias"), server()), "formula: dt_bias ignored", **RAW),
    of_rule(
        "gates-along-v", server("along values"), "indexing: channel gates", supports="channel_gates"
    ),
    of_rule(
        "first-slot", server("first slot"), "indexing: accepted token", supports="token_states"
    ),
    of_rule("undeclared-narrow-pool", server("narrow pool"), "narrow state: narrow state"),
    of_rule(
        "narrower-pool",
        server("narrow pool"),
        "narrow state: narrow state",
        conventions={"state_dtype": "float16"},
    ),
    of_rule(
        "padding-written",
        server("padding written", padding=0),
        "indexing: state pool",
        conventions={"padding_slot": 0},
    ),
    of_rule(
        "raw-narrow-parameters", raw(gates("narrow log"), server()), "narrow arithmetic", **RAW
    ),
    of_gates("narrow-sum", gates("narrow"), "narrow arithmetic: narrow gate"),
    of_gates("no-dt-bias", gates("no bias"), "formula: dt_bias ignored"),
    of_gates("no-exp", gates("no exp"), "formula: A_log form"),
    of_gates("threshold", gates("threshold"), "formula: softplus threshold"),
    of_gates("unguarded", gates("unguarded"), "exponent range"),
    of_gates("heads-wrap", gates("heads wrap"), "indexing: heads"),
    of_gates("doubled", gates("doubled"), "convention: beta factor"),
    of_gates("bounded", channel_gates(-5), "convention: gate form", supports="channel_gates"),
    of_gates(
        "no-log-gradient", backward_of(gates(), 2, torch.zeros_like), "backward: zero gradient"
    ),
    of_gates("spelled-out", gates("spelled out"), "backward", **TRAINED),
    of_conv("slot-0-pads", conv(padding=0), "convention: padding slot", lacks="padding"),
    of_conv("flipped-gradient", backward_of(conv(), 1, lambda x: x.flip(1)), "backward"),
    of_conv("constant-history", conv_training("constant history"), "backward"),
    of_conv("short-call-gradient", conv_training("short call"), "backward"),
    of_conv("padded-tail", conv("padded tail"), "carry: state"),
    of_conv("masked", conv_masked, "indexing: NaN spreads"),
    of_conv("flipped", conv("flipped"), "formula: taps reversed"),
    of_conv("no-bias", conv("no bias"), "formula: bias ignored"),
    of_conv("no-silu", conv(activation=lambda y: y), "convention: activation"),
    of_conv("no-history", conv("no history"), "carry: state ignored"),
    of_conv("short-call", conv("short"), "carry: short sequence"),
    of_conv("leak", conv("leak"), "carry: packing"),
    of_conv("padding-slot", conv("padding"), "indexing: state pool"),
    of_conv("block-edge", conv("block edge"), "indexing: long sequence"),
    of_conv("dense", conv("dense"), "indexing: strides"),
    of_norm("gate-first", gated_norm("gate first"), "formula: gate order"),
    of_norm("sigmoid", gated_norm(activation=torch.sigmoid), "convention: activation"),
    of_norm("one-plus", gated_norm("one plus"), "convention: weight form"),
    of_norm("epsilon", gated_norm(default=1e-5), "formula: epsilon"),
    of_norm("epsilon-outside", gated_norm("outside"), "formula: epsilon"),
    of_norm("narrow-squares", gated_norm("narrow squares"), "exponent range"),
    of_norm("padded-mean", gated_norm("padded mean"), "indexing: size"),
    of_norm("constant-root", gated_norm("constant root"), "backward: wrong gradient"),
    of_norm_rope("complex", norm_rope(rotate=as_complex), "convention: pairing"),
    of_norm_rope("plain-weights", norm_rope("plain"), "convention: weight form"),
    of_norm_rope("one-weight", norm_rope("one weight"), "indexing: weights mixed up"),
    of_norm_rope("rope-first", norm_rope("rope first"), "formula: norm order"),
    of_norm_rope("epsilon", norm_rope(default=1e-5), "formula: epsilon"),
    of_positions("slow-pairs-rest", positions(change=slow_pairs_rest), "formula: frequencies"),
    of_positions("ramp-clamped", positions(tables.kernel("ramp clamped")), "formula"),
    of_positions(
        "half-gradient", backward_of(positions(), 1, lambda x: x / 2), "backward: scaled gradient"
    ),
    of_positions("backwards", positions(change=lambda c, s: (c, -s)), "convention: direction"),
]
