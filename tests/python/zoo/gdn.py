import itertools
from functools import partial

import torch

from . import inverse
from .specimen import (
    as_if_dense,
    chopped,
    flickering,
    specimens_of,
    through,
    unguarded_bfloat16,
    with_gradient,
)

# The rules take [B, H, T, ...] in the working dtype, with q scaled, and g and beta as columns.


def same(x):
    return x


def bfloat16(x):
    return through(x, torch.bfloat16)


def recurrent(q, k, v, g, beta, state, *, slip=None, keep=same):
    outs = []
    for q_t, k_t, v_t, g_t, beta_t in zip(
        *(x.split(1, 2) for x in (q, k, v, g, beta)), strict=True
    ):
        old = state
        state = state * (g_t if slip == "multiplier" else g_t.exp())
        known = 0 if slip == "no delta" else k_t @ (old if slip == "undecayed" else state)
        read = state
        state = keep(state + k_t.mT * (beta_t * (v_t - known)))
        outs.append(q_t @ (read if slip == "read early" else state))
    return torch.cat(outs, 2), state


def running_sum(g):
    return g.cumsum(2)


def sequential_sum(g):
    """One FP32 addition after another; torch's own keeps its sum in FP64 on a CPU."""
    return torch.cat(list(itertools.accumulate(g.split(1, 2))), 2)


def in_base_2(g):
    return (g * 1.4426950408889634).cumsum(2) * 0.6931471805599453


def chunked(
    q,
    k,
    v,
    g,
    beta,
    state,
    *,
    size=64,
    invert=inverse.solve,
    narrow=same,
    slip=None,
    keep=same,
    sums=running_sum,
    read=same,
):
    def product(a, b):
        result = narrow(a) @ narrow(b)
        return narrow(result) if slip == "narrow results" else result

    outs, pieces = [], zip(*(x.split(size, 2) for x in (q, k, v, g, beta)), strict=True)
    for q, k, v, g, beta in pieces:
        gamma = bfloat16(sums(g)) if slip == "narrow sum" else sums(g)
        gamma = gamma.clamp(min=-60) if slip == "sum clamped" else gamma
        if slip == "ratio":
            decay = gamma.exp() / gamma.mT.exp()
        elif slip == "factored":
            decay = gamma.exp() * (-gamma.mT).exp()
        elif slip == "factored float16":
            decay = gamma.exp() * through((-gamma.mT).exp(), torch.float16)
        elif slip == "masked late":
            decay = (gamma - gamma.mT).exp() * torch.ones(g.shape[2], g.shape[2]).tril()
        else:
            decay = (gamma - gamma.mT).tril().exp()
        gram = product(beta * k, k.mT)
        x = invert((gram if slip == "undecayed L" else gram * decay).tril(-1))
        delta = product(x, beta * v) - product(product(x, beta * gamma.exp() * k), state)
        scores = (product(q, k.mT) * decay).tril(1 if slip == "peek" else -(slip == "no diagonal"))
        past = product(read(q * gamma.exp()), read(state))
        outs.append(past + product(read(scores), read(delta)))
        last = gamma[:, :, -1:]
        if slip == "tail skipped" and g.shape[2] < size:
            break
        if slip == "padded gate" and g.shape[2] < size:  # the last gate again, where 0 belongs
            last = last + g[:, :, -1:] * (size - g.shape[2])
        update = product((k * (last - gamma).exp()).mT, delta)
        carried = 0 if slip == "no carry" and len(outs) > 1 else state
        if slip == "narrow hand-over" and len(outs) > 1:
            carried = bfloat16(carried)
        state = keep(carried * (1 if slip == "undecayed carry" else last.exp()) + update)
    return torch.cat(outs, 2), state


def without_w(q, k, v, g, beta, state, *, size):
    """Solves for the corrections themselves, with the gates summed over the whole sequence."""
    outs, before = [], 0
    pieces = zip(*(x.split(size, 2) for x in (q, k, v, g.cumsum(2), beta)), strict=True)
    for q, k, v, total, beta in pieces:
        gamma, decay = total - before, (total - total.mT).tril().exp().tril()
        residual = beta * (v - gamma.exp() * (k @ state))
        delta = torch.linalg.solve_triangular(
            beta * (k @ k.mT) * decay, residual, upper=False, unitriangular=True
        )
        outs.append(gamma.exp() * (q @ state) + (q @ k.mT * decay) @ delta)
        before = total[:, :, -1:]
        state = state * gamma[:, :, -1:].exp() + k.mT @ (delta * (before - total).exp())
    return torch.cat(outs, 2), state


def by_transitions(q, k, v, g, beta, state):
    """Multiplies the state by each token's transition matrix, which no other algorithm forms."""
    outs, identity = [], torch.eye(k.shape[3])
    for q_t, k_t, v_t, g_t, beta_t in zip(
        *(x.split(1, 2) for x in (q, k, v, g, beta)), strict=True
    ):
        state = g_t.exp() * (identity - beta_t * k_t.mT * k_t) @ state + beta_t * k_t.mT * v_t
        outs.append(q_t @ state)
    return torch.cat(outs, 2), state


def l2norm(x):
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def l2norm_of_two_epsilons(x):
    """Its gradient is that of a norm with an epsilon of 1e-12."""
    other = x * (x.square().sum(-1, keepdim=True) + 1e-12).rsqrt()
    return l2norm(x).detach() + (other - other.detach())


def kernel(rule=chunked, *, work=torch.float32, norm=l2norm, tiled=False, cast=None, **plan):
    def fn(
        q, k, v, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, scale=None
    ):
        dtype, group = q.dtype, v.shape[2] // k.shape[2]
        q, k, v, g, beta = (
            x.transpose(1, 2).to(work) for x in (q, k, v, g[..., None], beta[..., None])
        )
        if use_qk_l2norm_in_kernel:
            q, k = norm(q), norm(k)
        q, k = (x.tile(group, 1, 1) if tiled else x.repeat_interleave(group, 1) for x in (q, k))
        state = k.new_zeros(*k.shape[:2], k.shape[3], v.shape[3])
        state = state if initial_state is None else initial_state.to(work)
        out, state = rule(q * (scale or k.shape[3] ** -0.5), k, v, g, beta, state, **plan)
        out = cast(out) if cast and dtype == torch.bfloat16 else out.to(dtype)
        return out.transpose(1, 2), state.float() if output_final_state else None

    return fn


plain = kernel()
tensor_cores = kernel(narrow=bfloat16, norm=lambda x: bfloat16(l2norm(x)))


def changed(fn=plain, *, out=same, state=same, **changes):
    """fn with each named input changed on its way in, and its results on their way out."""

    def wrapped(q, k, v, **options):
        given = {"q": q, "k": k, "v": v} | options
        for name, change in changes.items():
            given[name] = None if given[name] is None else change(given[name])
        results = fn(**given)
        return out(results[0]), None if results[1] is None else state(results[1])

    return wrapped


def with_scale(default, fn=plain):
    return lambda q, k, v, scale=None, **options: fn(
        q, k, v, scale=scale or default(k, v), **options
    )


def in_input_dtype(q, k, v, **options):
    """Everything that is stored between steps has the inputs' dtype, except the state."""
    narrow = partial(through, dtype=q.dtype)
    product = lambda a, b: narrow(a) @ narrow(b)  # noqa: E731
    invert = partial(inverse.by_blocks, size=16, product=product)
    return kernel(narrow=narrow, norm=lambda x: narrow(l2norm(x)), invert=invert)(
        q, k, v, **options
    )


def by_length(short, long, most=1):
    return lambda q, k, v, **options: (short if q.shape[1] <= most else long)(q, k, v, **options)


def wrapped(axis, length):
    """An index along one axis that wraps."""
    return lambda x: x.index_select(axis, torch.arange(x.shape[axis]) % length)


def narrow_l2norm(x):
    return bfloat16(x * bfloat16((bfloat16(bfloat16(x * x).sum(-1, keepdim=True)) + 1e-6).rsqrt()))


def rms_norm(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * x.shape[-1] ** -0.5


def packing(slip=None):
    cache = {}

    def fn(q, k, v, g, beta, initial_state, output_final_state, cu_seqlens=None, **options):
        if cu_seqlens is None:
            return plain(q, k, v, g, beta, initial_state, output_final_state, **options)
        if slip == "cached":
            cu_seqlens = cache.setdefault((len(cu_seqlens), q.shape[1]), cu_seqlens)
        if slip == "scale" and "scale" in options:
            cu_seqlens[len(cu_seqlens)]
        results = []
        for n, (start, stop) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
            slot = {"first state": 0, "32 states": n % 32}.get(slip, n)
            state = None if initial_state is None else initial_state[slot : slot + 1]
            state = results[-1][1] if slip == "shared" and n else state
            arrays = (x[:, start:stop] for x in (q, k, v, g, beta))
            results.append(plain(*arrays, state, True, **options))
        outs, states = zip(*results, strict=True)
        return torch.cat(outs, 1), torch.cat(states) if output_final_state else None

    return fn


def pooled(padding_slot=None, least=0, fn=plain):
    def on_a_pool(q, k, v, initial_state, state_indices=None, inplace_state=False, **options):
        if state_indices is None:
            return fn(q, k, v, initial_state=initial_state, **options)
        out, states = fn(q, k, v, initial_state=initial_state[state_indices], **options)
        for slot, state in zip(state_indices.tolist(), states, strict=True):
            if slot >= least or padding_slot is not None:
                initial_state[slot if slot >= 0 else padding_slot] = state
        return out, initial_state

    return on_a_pool


def packing_needs_states(q, k, v, cu_seqlens=None, **options):
    assert cu_seqlens is None or options["initial_state"] is not None
    return packing()(q, k, v, cu_seqlens=cu_seqlens, **options)


def gate_optional(gradient_without_gate=same, fn=plain):
    def with_or_without(q, k, v, g, beta, **options):
        if g is None:
            g, k = torch.zeros(beta.shape), with_gradient(k, gradient_without_gate)
        return fn(q, k, v, g, beta, **options)

    return with_or_without


def state_in_place(q, k, v, initial_state, **options):
    given = None if initial_state is None else initial_state.clone()
    out, state = plain(q, k, v, initial_state=given, **options)
    return out, state if given is None or state is None else initial_state.copy_(state)


def limited(fits):
    def fn(q, k, v, **options):
        assert fits(q.shape[1]), "unsupported length"
        return plain(q, k, v, **options)

    return fn


def noisy(x):
    return x + (torch.rand(x.shape) < 1e-4)


calls = itertools.count()
specimen = specimens_of("gated_delta_rule")
value_major = changed(initial_state=lambda x: x.mT, state=lambda x: x.mT)
value_major_in_place = changed(state_in_place, initial_state=lambda x: x.mT, state=lambda x: x.mT)
by_multiplier = changed(g=torch.log)
unscaled = with_scale(lambda k, v: 1)
always_normalising = changed(use_qk_l2norm_in_kernel=lambda _: True)
floored = partial(torch.nn.functional.normalize, dim=-1)

SOUND = [
    specimen("recurrent", kernel(recurrent), precision="float32"),
    specimen("chunks-of-16", kernel(size=16, invert=inverse.by_rows), precision="float32"),
    specimen("chunks-of-24", kernel(size=24), precision="float32"),
    specimen("chunks-of-128", kernel(size=128, sums=in_base_2), precision="float32"),
    specimen("doubling", kernel(invert=inverse.doubling), precision="float32"),
    specimen("float64", kernel(work=torch.float64, size=32), precision="float32"),
    specimen("without-w", kernel(without_w, size=48)),
    specimen("bfloat16-products", tensor_cores),
    specimen("bfloat16-products-32", kernel(narrow=bfloat16, size=32, invert=inverse.doubling)),
    specimen("bfloat16-products-128", kernel(narrow=bfloat16, size=128)),
    specimen("bfloat16-results", kernel(narrow=bfloat16, slip="narrow results")),
    specimen("chopped-tf32", kernel(narrow=partial(chopped, bits=11))),
    specimen("input-dtype", in_input_dtype),
    specimen("decode-or-prefill", by_length(kernel(recurrent), tensor_cores)),
    specimen(
        "every-option",
        pooled(fn=gate_optional(fn=packing())),
        precision="float32",
        supports=("packing", "state_pool", "no_gate"),
    ),
    specimen("whole-chunks-only", limited(lambda n: n % 64 == 0), token_multiple=64),
    specimen("short-only", limited(lambda n: n <= 48), max_tokens=48),
    specimen(
        "like-a-server",
        with_scale(lambda k, v: 1, pooled(least=1, fn=value_major_in_place)),
        conventions={"scale": 1, "state_layout": "vk", "padding_slot": 0},
        inplace=True,
    ),
    specimen(
        "always-normalises",
        changed(
            kernel(sums=sequential_sum, norm=rms_norm),
            use_qk_l2norm_in_kernel=lambda _: True,
            beta=lambda x: 2 * x,
        ),
        conventions={"l2norm": "always", "epsilon": "mean 1e-6", "beta_factor": 2},
    ),
    specimen(
        "other-conventions",
        changed(kernel(tiled=True, norm=floored), g=torch.log),
        conventions={"gate": "multiplier", "head_mapping": "tiled", "epsilon": "floor 1e-12"},
    ),
    specimen("sequential-sum", kernel(sums=sequential_sum), precision="float32"),
    specimen("transition-matrices", by_length(kernel(by_transitions), plain, 70)),
    specimen("fast-path-when-long", by_length(plain, tensor_cores, 256)),
    specimen("tf32-for-the-output-only", kernel(read=partial(chopped, bits=11))),
    specimen("bfloat16-for-the-output-only", kernel(read=bfloat16)),
    specimen("bfloat16-l2norm-only", kernel(norm=narrow_l2norm)),
    specimen("scale-last", changed(unscaled, out=lambda x: x * 0.125), sizes=64, lacks="scale"),
]

FAULTY = [
    specimen("multiplier", kernel(recurrent, slip="multiplier"), "convention: gate space"),
    specimen("multiplier-by-log", by_multiplier, "convention: gate space"),
    specimen("exp2", changed(tensor_cores, g=lambda g: g * 0.69314718), "convention: gate space"),
    specimen("value-major", value_major, "convention: state transposed"),
    specimen(
        "final-state-transposed", changed(state=lambda x: x.mT), "convention: state transposed"
    ),
    specimen("heads-tiled", kernel(tiled=True), "convention: head mapping"),
    specimen("unscaled", unscaled, "convention: scale"),
    specimen("scale-by-v", with_scale(lambda k, v: v.shape[3] ** -0.5), "convention: scale"),
    specimen("scale-fixed", with_scale(lambda k, v: 128**-0.5, tensor_cores), "convention: scale"),
    specimen(
        "port",
        with_scale(
            lambda k, v: 1,
            changed(
                kernel(recurrent, slip="no delta", keep=lambda x: x.clamp(-1e4, 1e4)),
                g=lambda g: g.clamp(-4, 4),
            ),
        ),
        "formula: no delta correction",
        "convention: scale",
        "formula: gate clamped",
        "formula: state clamped",
    ),
    specimen("no-delta", kernel(recurrent, slip="no delta"), "formula: no delta correction"),
    specimen(
        "gate-clamped", changed(tensor_cores, g=lambda g: g.clamp(min=-20)), "formula: gate clamped"
    ),
    specimen("epsilon-floor", kernel(norm=partial(floored, eps=1e-6)), "formula: epsilon"),
    specimen(
        "epsilon-1e-5",
        kernel(
            norm=lambda x: x / (x.square().sum(-1, keepdim=True) + 1e-5).sqrt(), narrow=bfloat16
        ),
        "formula: epsilon",
    ),
    specimen(
        "no-epsilon", kernel(norm=lambda x: x / x.norm(dim=-1, keepdim=True)), "formula: epsilon"
    ),
    specimen("l2norm-ignored", kernel(norm=same), "formula: l2norm ignored"),
    specimen("l2norm-forced", always_normalising, "flag: l2norm forced"),
    specimen("beta-sigmoid", changed(beta=torch.sigmoid), "formula: beta form"),
    specimen("beta-clamped", changed(beta=lambda x: x.clamp(max=1)), "formula: beta clamped"),
    specimen("undecayed", kernel(recurrent, slip="undecayed"), "formula: decay order"),
    specimen("no-diagonal", kernel(slip="no diagonal"), "formula: output order"),
    specimen(
        "decode-forgets-gate",
        by_length(changed(g=torch.zeros_like), plain),
        "formula: gate ignored",
    ),
    specimen("no-nan-guard", kernel(cast=unguarded_bfloat16), "rounding: NaN lost"),
    specimen("nan-to-zero", changed(out=torch.nan_to_num), "rounding: NaN lost"),
    specimen("truncating", kernel(cast=lambda x: chopped(x, 8).bfloat16()), "rounding: truncation"),
    specimen("not-eagers-bits", plain, "parity", exact=True),
    specimen("bfloat16-state", kernel(recurrent, keep=bfloat16), "narrow state"),
    specimen("bfloat16-state-chunked", kernel(narrow=bfloat16, keep=bfloat16), "narrow state"),
    specimen("bfloat16-state-read", changed(initial_state=bfloat16), "narrow state"),
    specimen("narrow-sum", kernel(slip="narrow sum"), "narrow arithmetic: narrow gate"),
    specimen("bfloat16-gate", changed(tensor_cores, g=bfloat16), "narrow arithmetic: narrow gate"),
    specimen(
        "looser-class", tensor_cores, "narrow arithmetic: precision class", precision="float32"
    ),
    specimen("squaring", kernel(invert=inverse.squaring), "unstable inverse"),
    specimen(
        "squaring-32", kernel(invert=inverse.squaring, size=32, narrow=bfloat16), "unstable inverse"
    ),
    specimen(
        "series",
        kernel(invert=partial(inverse.series, terms=8), narrow=bfloat16),
        "unstable inverse",
    ),
    specimen("ratio", kernel(slip="ratio"), "exponent range: strong decay"),
    specimen("factored", kernel(slip="factored", size=16), "exponent range: strong decay"),
    specimen("factored-float16", kernel(slip="factored float16"), "exponent range: strong decay"),
    specimen("masked-late", kernel(slip="masked late"), "backward", supports="gradients"),
    specimen("sum-clamped", kernel(slip="sum clamped"), "exponent range: strong decay"),
    specimen(
        "float16-products",
        kernel(narrow=partial(through, dtype=torch.float16)),
        "exponent range: value range",
    ),
    specimen("packing-shared", packing("shared"), "carry: packing"),
    specimen("packing-first-state", packing("first state"), "carry: packing"),
    specimen(
        "packing-ignored",
        lambda q, k, v, cu_seqlens=None, **options: plain(q, k, v, **options),
        "carry: packing",
    ),
    specimen("no-carry", kernel(slip="no carry"), "carry"),
    specimen("undecayed-carry", kernel(slip="undecayed carry"), "carry"),
    specimen("tail-skipped", kernel(slip="tail skipped"), "indexing: partial chunk"),
    specimen("padded-gate", kernel(slip="padded gate"), "indexing: partial chunk"),
    specimen(
        "initial-state-ignored",
        changed(initial_state=lambda _: None),
        "flag: initial state ignored",
    ),
    specimen("no-final-state", changed(state=lambda _: None), "flag: result missing"),
    specimen("peek", kernel(slip="peek"), "causality"),
    specimen("padding-slot-0", pooled(0), "indexing: state pool"),
    specimen("padding-slot-last", pooled(-1), "indexing: state pool"),
    specimen(
        "first-rows-state", changed(initial_state=lambda x: x[:1].expand_as(x)), "indexing: rows"
    ),
    specimen(
        "first-heads-beta", changed(beta=lambda x: x[..., :1].expand_as(x)), "indexing: heads"
    ),
    specimen("gate-layout", changed(g=lambda g: g.reshape(g.mT.shape).mT), "indexing: heads"),
    specimen("strides", changed(v=as_if_dense), "indexing: strides"),
    specimen(
        "lanes-past-64", changed(out=lambda x: x * (torch.arange(x.shape[3]) < 64)), "indexing"
    ),
    specimen("state-in-place", state_in_place, "overwrite"),
    specimen("whole-chunks-only", limited(lambda n: n % 64 == 0), "interface: raises"),
    specimen(
        "zero-gate-gradient",
        changed(g=partial(with_gradient, change=torch.zeros_like)),
        "backward: zero gradient",
    ),
    specimen("state-detached", changed(initial_state=torch.detach), "backward: zero gradient"),
    specimen("final-state-detached", changed(state=torch.detach), "backward: wrong gradient"),
    specimen(
        "beta-gradient-off",
        changed(tensor_cores, beta=partial(with_gradient, change=lambda x: 1.2 * x)),
        "backward: scaled gradient",
    ),
    specimen(
        "gradient-bias",
        changed(tensor_cores, v=partial(with_gradient, change=lambda x: 1.02 * x)),
        "backward: scaled gradient",
    ),
    specimen("backward-epsilon", kernel(norm=l2norm_of_two_epsilons), "backward"),
    specimen(
        "norm-detached",
        kernel(norm=lambda x: x * (x.detach().square().sum(-1, keepdim=True) + 1e-6).rsqrt()),
        "backward: wrong gradient",
    ),
    specimen("race", changed(state=lambda x: flickering(x, calls, 41)), "race"),
    specimen("race-gross", changed(out=noisy), "race"),
    specimen(
        "three-at-once",
        changed(kernel(invert=inverse.squaring, slip="ratio"), state=lambda x: x.mT),
        "unstable inverse",
        "exponent range",
        "convention: state transposed",
    ),
    specimen("undecayed-l", kernel(slip="undecayed L"), "formula: chunk decay"),
    specimen(
        "l-negated", kernel(invert=lambda l: inverse.solve(-l), size=32), "formula: chunk inverse"
    ),
    specimen(
        "scale-1-percent", with_scale(lambda k, v: 1.01 * k.shape[3] ** -0.5), "formula: scale"
    ),
    specimen(
        "scale-bias",
        with_scale(lambda k, v: 1.005 * k.shape[3] ** -0.5, tensor_cores),
        "formula: scale",
        dtypes="bfloat16",
    ),
    specimen(
        "scale-bias-float32",
        with_scale(lambda k, v: 1.0001 * k.shape[3] ** -0.5),
        "formula: scale",
        dtypes="bfloat16",
    ),
    specimen(
        "scale-bias-at-128",
        with_scale(lambda k, v: k.shape[3] ** -0.5 * (1.005 if k.shape[3] == 128 else 1)),
        "formula: scale",
    ),
    specimen(
        "beta-bias",
        changed(tensor_cores, beta=lambda x: 1.005 * x.float()),
        "formula: beta factor",
        dtypes="bfloat16",
    ),
    specimen(
        "beta-bias-float32",
        changed(beta=lambda x: 1.0001 * x.float()),
        "formula: beta factor",
        dtypes="bfloat16",
    ),
    specimen(
        "gate-bias",
        changed(tensor_cores, g=lambda g: 1.005 * g),
        "formula: gate factor",
        dtypes="bfloat16",
    ),
    specimen(
        "gate-bias-float32",
        changed(g=lambda g: 1.0001 * g),
        "formula: gate factor",
        dtypes="bfloat16",
    ),
    specimen("offsets-cached", packing("cached"), "carry: packing"),
    specimen("packing-and-scale", packing("scale"), "interface: raises", quick=False),
    specimen("packing-needs-states", packing_needs_states, "interface: raises"),
    specimen("gradient-without-gate", gate_optional(lambda x: x / 2), "backward: scaled gradient"),
    specimen("gate-halved", changed(g=lambda g: g / 2), "convention: gate factor"),
    specimen("beta-complement", changed(beta=lambda x: 1 - x), "formula: beta form"),
    specimen("beta-late", changed(beta=lambda x: x.roll(1, 1)), "formula: beta shifted"),
    specimen("beta-narrowed", changed(beta=bfloat16), "narrow arithmetic: narrow beta"),
    specimen("rms-norm", kernel(norm=rms_norm), "formula: epsilon"),
    specimen("slot-0-pads", pooled(least=1), "convention: padding slot"),
    specimen("narrow-hand-over", kernel(slip="narrow hand-over", narrow=bfloat16), "narrow state"),
    specimen("gates-of-32-heads", by_length(plain, changed(g=wrapped(2, 32))), "indexing: heads"),
    specimen("states-of-32-sequences", packing("32 states"), "indexing: rows", quick=False),
    specimen(
        "gates-of-4096-tokens", changed(g=wrapped(1, 4096)), "indexing: long sequence", quick=False
    ),
    specimen("zero-gate-resets", changed(g=lambda g: g.where(g != 0, -30)), "formula: zero inputs"),
    specimen(
        "four-conventions",
        changed(
            with_scale(lambda k, v: 1, kernel(tiled=True, norm=floored)),
            initial_state=lambda x: x.mT,
            state=lambda x: x.mT,
        ),
        "convention: state transposed",
        "convention: head mapping",
        "convention: scale",
        "formula: epsilon",
    ),
]
