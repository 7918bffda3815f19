import itertools

import torch

from .specimen import as_if_dense, chopped, flickering, specimens_of, through


def eye_like(l):
    return torch.eye(l.shape[-1], dtype=l.dtype, device=l.device).expand_as(l)


def solve(l):
    return torch.linalg.solve_triangular(l, eye_like(l), upper=False, unitriangular=True)


def by_rows(l):
    x = eye_like(l)[..., :1, :]
    for i in range(1, l.shape[-1]):
        x = torch.cat([x, eye_like(l)[..., i : i + 1, :] - l[..., i : i + 1, :i] @ x], -2)
    return x


def by_blocks(l, leaf=solve, size=1, product=torch.matmul, sign=-1):
    """Inverts diagonal blocks of at most `size`, and joins them in pairs."""
    n = l.shape[-1]
    if n <= size:
        return leaf(l)
    half = 1 << (n - 1).bit_length() - 1
    top, bottom = (
        by_blocks(block, leaf, size, product, sign)
        for block in (l[..., :half, :half], l[..., half:, half:])
    )
    corner = sign * product(bottom, product(l[..., half:, :half], top))
    upper = torch.nn.functional.pad(top, (0, n - half))
    return torch.cat([upper, torch.cat([corner, bottom], -1)], -2)


def doubling(l, product=torch.matmul):
    """The same with whole matrices: each step joins all pairs of blocks at once."""
    x, index, size = eye_like(l), torch.arange(l.shape[-1], device=l.device), 1
    while size < l.shape[-1]:
        block = index // size
        corners = (block[:, None] == block + 1) & (block % 2 == 0)
        x = x - product(x, product(torch.where(corners, l, 0), x))
        size *= 2
    return x


def squaring(l, product=torch.matmul):
    x, power = eye_like(l) - l, l
    for _ in range((l.shape[-1] - 1).bit_length() - 1):
        power = product(power, power)
        x = x + product(x, power)
    return x


def newton(l, steps):
    x = eye_like(l)
    for _ in range(steps):
        x = x @ (2 * eye_like(l) - (eye_like(l) + l) @ x)
    return x


def series(l, terms):
    x = eye_like(l)
    for _ in range(terms):
        x = eye_like(l) - l @ x
    return x


def kernel(method, work=torch.float32, **options):
    return lambda l: method(l.to(work).tril(-1), **options).to(l.dtype)


def in_dtype(l):
    def product(a, b):
        return through(a, l.dtype) @ through(b, l.dtype)

    return kernel(doubling, product=product)(l)


def in_place(l):
    return l.copy_(plain(l))


def powers_of_two_only(l):
    n = l.shape[-1]
    if n & (n - 1):
        raise ValueError("n must be a power of two")
    return plain(l)


def masks_at_64_only(l):
    """As FLA's does, it otherwise counts on zeros on and above the diagonal."""
    return torch.linalg.inv(eye_like(l).float() + (l.tril(-1) if l.shape[-1] == 64 else l).float())


def spoiled(change):
    def fn(l):
        x = plain(l).contiguous()
        change(x, l)
        return x

    return fn


def refusing(l):
    assert len(l) < 9, "too many matrices"
    return plain(l)


plain = kernel(solve)
calls = itertools.count()
specimen = specimens_of("tri_inverse")

SOUND = [
    specimen("solve", plain),
    specimen("float64", kernel(solve, torch.float64)),
    specimen("rows", kernel(by_rows)),
    specimen("doubling", kernel(doubling)),
    specimen("blocks-of-16", kernel(by_blocks, size=16)),
    specimen("pivoted-lu", kernel(lambda l: torch.linalg.inv(eye_like(l) + l))),
    specimen(
        "chopped-tf32", kernel(doubling, product=lambda a, b: chopped(a, 11) @ chopped(b, 11))
    ),
    specimen("products-in-dtype", in_dtype),
    specimen("masks-at-64-only", masks_at_64_only),
    specimen("powers-of-two-only", powers_of_two_only),
    specimen("in-place", in_place, inplace=True),
    specimen("minus", lambda l: plain(-l), conventions={"sign": "minus"}),
]

FAULTY = [
    specimen("squaring", kernel(squaring), "unstable inverse"),
    specimen("squaring-32", kernel(by_blocks, leaf=squaring, size=32), "unstable inverse"),
    specimen("squaring-16", kernel(by_blocks, leaf=squaring, size=16), "unstable inverse"),
    specimen("newton-5-steps", kernel(newton, steps=5), "unstable inverse"),
    specimen("three-terms", kernel(series, terms=3), "formula: truncated series"),
    specimen("minus", lambda l: plain(-l), "convention: sign"),
    specimen("transposed", lambda l: plain(l).mT, "convention: transposed"),
    specimen("no-diagonal", lambda l: plain(l).tril(-1), "convention: no diagonal"),
    specimen("unjoined", kernel(by_blocks, size=16, sign=0), "formula: blocks not joined"),
    specimen("join-sign", kernel(by_blocks, size=32, sign=1), "formula: block join"),
    specimen("bfloat16-input", lambda l: plain(through(l, torch.bfloat16)), "narrow arithmetic"),
    specimen("first-matrix", lambda l: plain(l[:1]).expand_as(l), "indexing: rows"),
    specimen("last-of-many", spoiled(lambda x, l: x[8:].zero_()), "indexing: rows"),
    specimen("strides", lambda l: plain(as_if_dense(l)), "indexing: strides"),
    specimen("nan-to-zero", lambda l: plain(l.nan_to_num()), "rounding: NaN lost"),
    specimen("clamped", lambda l: plain(l).clamp(-8, 8), "exponent range"),
    specimen("in-place", in_place, "overwrite"),
    specimen("raises", refusing, "interface: raises"),
    specimen("race", lambda l: flickering(plain(l), calls, 23), "race"),
    specimen("one-element", spoiled(lambda x, l: x[..., -1, 0].add_(0.25)), "unexplained"),
]
