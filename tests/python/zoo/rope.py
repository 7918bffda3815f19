import itertools
from functools import partial

import torch

from .specimen import (
    as_if_dense,
    chopped,
    flickering,
    specimens_of,
    through,
    unguarded_bfloat16,
    with_gradient,
)


def half_turn(x):
    low, high = x.chunk(2, -1)
    return torch.cat([-high, low], -1)


def neighbour_turn(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def step(x, c, s, turn=half_turn):
    return x * c + turn(x) * s


def wide(x, c, s, work=torch.float32):
    return step(x.to(work), c.to(work), s.to(work)).to(x.dtype)


def addcmul(x, c, s):
    return torch.addcmul(x * c, half_turn(x), s)


def one_angle(x, c, s):
    n = x.shape[-1] // 2
    product = torch.complex(*x.float().chunk(2, -1)) * torch.complex(
        c[..., :n].float(), s[..., :n].float()
    )
    return torch.cat([product.real, product.imag], -1).to(x.dtype)


def neighbours_from_halves(x, c, s):
    c, s = (table[..., : x.shape[-1] // 2].repeat_interleave(2, -1) for table in (c, s))
    return step(x, c, s, neighbour_turn)


def to_halves(x, c, s):
    return step(torch.cat([x[..., ::2], x[..., 1::2]], -1), c, s)


def hazard(x, c, s):
    (a, b), (c1, c2), (s1, s2) = (y.chunk(2, -1) for y in (x, c, s))
    a = a * c1 - b * s1
    return torch.cat([a, b * c2 + a * s2], -1)


def kernel(rotate=step, *, back=False, tables=lambda x: x, axis=1):
    def fn(q, k, cos, sin):
        c, s = (tables(table).unsqueeze(axis) for table in (cos, sin))
        rest = q.shape[-1] - c.shape[-1]
        if back:
            return [torch.cat([x[..., :rest], rotate(x[..., rest:], c, s)], -1) for x in (q, k)]
        width = c.shape[-1]
        return [torch.cat([rotate(x[..., :width], c, s), x[..., width:]], -1) for x in (q, k)]

    return fn


eager = kernel()


def whole_heads(q, k, cos, sin):
    return [step(x, cos[:, None], sin[:, None]) for x in (q, k)]


def in_place(q, k, cos, sin):
    for x, y in zip((q, k), kernel(wide)(q.clone(), k.clone(), cos, sin), strict=True):
        x.copy_(y)
    return q, k


def width_lost(q, k, cos, sin):
    """Pairs lanes across the whole head, with the tables padded by angles of 0."""

    def padded(table, value):
        missing = (q.shape[-1] - table.shape[-1]) // 2
        halves = (torch.nn.functional.pad(x, (0, missing), value=value) for x in table.chunk(2, -1))
        return torch.cat(list(halves), -1)

    return whole_heads(q, k, padded(cos, 1), padded(sin, 0))


def after(change, fn=eager):
    """Changes the results: change(y, x, cos)."""

    def changed(q, k, cos, sin):
        return [change(y, x, cos) for x, y in zip((q, k), fn(q, k, cos, sin), strict=True)]

    return changed


def before(change, fn=eager):
    return lambda q, k, cos, sin: fn(change(q), change(k), cos, sin)


def only_first(axis, count):
    """A grid that covers `count(length)` entries of an axis, and leaves the rest as they came."""

    def change(y, x, cos):
        n = count(x.shape[axis])
        return torch.cat([y.narrow(axis, 0, n), x.narrow(axis, n, x.shape[axis] - n)], axis)

    return after(change)


def by_hand(backward):
    class Rotation(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, c, s):
            ctx.tables = c, s
            return step(x, c, s).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.tables), None, None

    return kernel(Rotation.apply)


def transposed(grad, c, s):
    return grad * c - half_turn(grad * s)


def in_its_buffer(grad, c, s):
    """Writes through the strides as a GPU kernel would, whatever they are."""
    result = transposed(grad, c, s)
    if 0 in grad.stride():
        return grad.as_strided([1], [1]).copy_(result.flatten()[-1:]).expand_as(grad)
    return grad.copy_(result)


def no_nan_guard(x, c, s):
    y = step(x.float(), c.float(), s.float())
    return unguarded_bfloat16(y) if x.dtype == torch.bfloat16 else y.to(x.dtype)


def truncating(x, c, s):
    y = step(x.float(), c.float(), s.float())
    return (chopped(y, 8) if x.dtype == torch.bfloat16 else y).to(x.dtype)


def ignores_axis(q, k, cos, sin, unsqueeze_dim=1):
    return eager(q, k, cos, sin)


def stray_write(q, k, cos, sin):
    if q.storage_offset():
        q.as_strided([1], [1], q.storage_offset() - 1).zero_()
    return eager(q, k, cos, sin)


def cached_tables(q, k, cos, sin, cache={}):  # noqa: B006
    return eager(q, k, *cache.setdefault((cos.shape, cos.dtype), (cos, sin)))


def short_only(q, k, cos, sin):
    assert q.shape[2] <= 2048, "sequence too long"
    return eager(q, k, cos, sin)


def renormalised(x, c, s):
    norm = torch.hypot(c, s).clamp(min=1)
    return step(x, c / norm, s / norm)


def by_matrix(x, c, s):
    """The partner comes from a product with a signed permutation, as on a matrix unit."""
    turn = half_turn(torch.eye(x.shape[-1], dtype=x.dtype))
    return x * c + x @ turn * s


def by_three_products(x, c, s):
    """Gauss's complex product, in which larger terms cancel."""
    n = x.shape[-1] // 2
    (a, b), c, s = x.float().chunk(2, -1), c[..., :n].float(), s[..., :n].float()
    shared = c * (a + b)
    return torch.cat([shared - b * (c + s), shared + a * (s - c)], -1).to(x.dtype)


def with_scaled_q(q, k, cos, sin):
    q, k = eager(q, k, cos, sin)
    return q * 0.3, k


def k_by_strides_of_q(q, k, cos, sin):
    fits = q.stride(2) == k.stride(2) or q.shape[2] == 1
    misread = k.as_strided(k.shape, (*k.stride()[:2], min(q.stride(2), k.stride(2)), k.stride(3)))
    return eager(q, k if fits or q.stride(1) < q.stride(2) else misread, cos, sin)


def cross_wired(q, k, cos, sin):
    q, k = eager(q, k, cos, sin)
    return torch.cat([q[..., :8], k[:, :1, :, 8:].expand_as(q[..., 8:])], -1), k


def rows_taken_as_tokens(x):
    """Keeps the inner strides, and takes a row to follow on from the one before it."""
    stride = x.shape[1] * x.stride(1)
    return x.as_strided(x.shape, (stride, *x.stride()[1:])) if x.stride(2) == x.shape[3] else x


def ernie(q, k, cos, sin):
    return kernel(tables=lambda x: x.repeat_interleave(2, -1), axis=2)(q, k, cos, sin)


calls = itertools.count()
specimen = specimens_of("rope")
neighbours = kernel(partial(step, turn=neighbour_turn))

SOUND = [
    specimen("eager-exact", eager, exact=True),
    specimen("wide", kernel(wide), exact="wide"),
    specimen("float64", kernel(partial(wide, work=torch.float64))),
    specimen("addcmul", kernel(addcmul)),
    specimen("complex-one-angle", kernel(one_angle)),
    specimen("whole-heads-only", whole_heads),
    specimen("backward-by-hand", by_hand(transposed)),
    specimen("in-place", in_place, inplace=True),
    specimen("adjacent", neighbours, conventions={"pairing": "adjacent"}),
    specimen(
        "glm",
        kernel(neighbours_from_halves),
        conventions={"pairing": "adjacent", "table": "first_half"},
    ),
    specimen("deepseek", kernel(to_halves), conventions={"pairing": "adjacent_to_half"}),
    specimen("ernie-image", ernie, conventions={"table": "doubled", "layout": "bshd"}),
    specimen("by-matrix", kernel(by_matrix)),
    specimen("three-products", kernel(by_three_products)),
    specimen("scaled-q", with_scaled_q, conventions={"q_factor": 0.3}),
]

FAULTY = [
    specimen(
        "halves-for-neighbours", eager, "convention: pairing", conventions={"pairing": "adjacent"}
    ),
    specimen("neighbours", neighbours, "convention: pairing"),
    specimen(
        "glm", kernel(neighbours_from_halves), "convention: pairing", "convention: table layout"
    ),
    specimen("deepseek", kernel(to_halves), "convention: pairing"),
    specimen("mirrored", kernel(partial(step, turn=lambda x: x.flip(-1))), "convention: pairing"),
    specimen("cached-tables", cached_tables, "carry: stale inputs"),
    specimen("width-lost", width_lost, "convention: rotary width"),
    specimen("back-slice", kernel(back=True), "convention: rotary width"),
    specimen(
        "tail-zeroed",
        after(lambda y, x, cos: y * (torch.arange(y.shape[-1]) < cos.shape[-1])),
        "convention: rotary width",
    ),
    specimen("other-way", kernel(lambda x, c, s: step(x, c, -s)), "convention: direction"),
    specimen("scaled", after(lambda y, x, cos: y * 0.125), "convention: scale"),
    specimen("scale-bias", after(lambda y, x, cos: y * 1.005), "formula: scale", dtypes="bfloat16"),
    specimen("tokens-first", kernel(axis=2), "convention: layout"),
    specimen("swapped", kernel(lambda x, c, s: step(x, s, c)), "formula: cos and sin swapped"),
    specimen(
        "no-minus",
        kernel(partial(step, turn=lambda x: x.roll(x.shape[-1] // 2, -1))),
        "formula: sign",
    ),
    specimen("hazard", kernel(hazard), "formula: in-place hazard"),
    specimen(
        "k-left", lambda q, k, cos, sin: (eager(q, k, cos, sin)[0], k), "formula: not rotated"
    ),
    specimen("renormalised", kernel(renormalised), "formula: scaled tables"),
    specimen("one-rounding", kernel(partial(wide, work=torch.float64)), "rounding", exact=True),
    specimen("addcmul", kernel(addcmul), "rounding: other recipe", exact=True),
    specimen("three-roundings", eager, "rounding: other recipe", exact="wide"),
    specimen("no-nan-guard", kernel(no_nan_guard), "rounding: NaN lost"),
    specimen("truncating", kernel(truncating), "rounding: truncation"),
    specimen(
        "bfloat16-tables",
        kernel(tables=partial(through, dtype=torch.bfloat16)),
        "narrow arithmetic",
    ),
    specimen(
        "float16-inside",
        kernel(partial(wide, work=torch.float16)),
        "exponent range",
        "narrow arithmetic",
    ),
    specimen("first-row-tables", kernel(tables=lambda x: x[:1]), "indexing: rows"),
    specimen("position-shift", kernel(tables=lambda x: x.roll(1, 1)), "indexing: position offset"),
    specimen(
        "positions-wrap",
        kernel(tables=lambda x: x[:, torch.arange(x.shape[1]) % 256]),
        "indexing: long sequence",
    ),
    specimen("tail-tokens", only_first(2, lambda n: n // 16 * 16), "indexing: partial block"),
    specimen("heads-floored", only_first(1, lambda n: 1 << n.bit_length() - 1), "indexing: heads"),
    specimen("lanes-past-128", only_first(3, lambda n: min(n, 64)), "indexing: head size"),
    specimen("heads-reversed", after(lambda y, x, cos: y.flip(1)), "indexing: heads"),
    specimen("strides", before(as_if_dense), "indexing: strides"),
    specimen("k-by-strides-of-q", k_by_strides_of_q, "indexing: strides"),
    specimen("row-stride", before(rows_taken_as_tokens), "indexing: strides"),
    specimen(
        "storage-offset",
        before(lambda x: x.as_strided(x.shape, x.stride(), 0) if x.is_contiguous() else x),
        "indexing: strides",
    ),
    specimen("cross-wired", cross_wired, "indexing: cross-wired"),
    specimen(
        "result-layout",
        after(lambda y, x, cos: y.transpose(1, 2).reshape(y.shape)),
        "indexing",
    ),
    specimen("stray-write", stray_write, "indexing: stray write"),
    specimen("axis-ignored", ignores_axis, "flag: unsqueeze_dim"),
    specimen("in-place", in_place, "overwrite"),
    specimen("raises", short_only, "interface: raises"),
    specimen("one-result", lambda *arrays: eager(*arrays)[0], "interface: wrong return"),
    specimen("sin-negated", by_hand(lambda g, c, s: step(g, c, -s)), "backward: sine negated"),
    specimen("not-reversed", by_hand(step), "backward: not reversed"),
    specimen("broadcast", by_hand(in_its_buffer), "backward: broadcast gradient", inplace=True),
    specimen(
        "broadcast-raises",
        by_hand(lambda g, c, s: g.copy_(transposed(g, c, s))),
        "backward: broadcast gradient",
        "backward: gradient overwritten",
    ),
    specimen("zero-gradient", by_hand(lambda g, c, s: 0 * g), "backward: zero gradient"),
    specimen(
        "half-gradient",
        before(lambda x: with_gradient(x, lambda g: g / 2)),
        "backward: scaled gradient",
    ),
    specimen(
        "gradient-in-float16",
        before(lambda x: with_gradient(x, lambda g: g * (g.abs() > 2**-14))),
        "backward",
    ),
    specimen("race", after(lambda y, x, cos: flickering(y, calls, 37)), "race"),
    specimen(
        "three-at-once",
        before(as_if_dense, kernel(lambda x, c, s: step(x, c, -s, neighbour_turn))),
        "convention: pairing",
        "convention: direction",
        "indexing: strides",
    ),
]
