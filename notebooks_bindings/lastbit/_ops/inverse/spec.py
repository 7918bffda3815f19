"""The triangular inverse's spec."""

from functools import partial
from random import Random

from lastbit._base.arrays import Tensor
from lastbit._base.foreign import Keywords
from lastbit._base.timing import Call
from lastbit._ops.spec import (
    Benchmark,
    Contenders,
    Headline,
    Mode,
    Recorded,
    Spec,
    copying,
    peer,
)

from . import cases, oracle
from .call import INVERT, tri_inverse


def _solve(l: Tensor, **options: bool) -> Call:
    """`solve_triangular(I + L, I)`, in FP32 as HF solves, with I + L made beforehand."""
    import torch

    identity = torch.eye(l.shape[-1], dtype=torch.float32, device=l.device)
    system = identity + l.float().tril(-1)
    solve = torch.linalg.solve_triangular
    return partial(solve, system, identity.expand_as(system), upper=False, **options)


def eager_inverse(l: Tensor) -> Tensor:
    inverse: Tensor = _solve(l)()
    return inverse.to(l.dtype)


def _draw(rng: Random) -> Keywords:
    return {
        "count": rng.choice([rng.randint(1, 12), rng.randint(1, 3000)]),
        "similarity": rng.choice([0, 0.9]),
        "beta_range": (0, rng.choice([1, 2])),
    }


def _peers(inputs: Keywords) -> Contenders:
    l = inputs["l"]

    def fla() -> Call:
        solve = peer("fla.ops.utils.solve_tril", "solve_tril")
        stacked = l.view(1, -1, 1, l.shape[-1])  # [B, T, H, n]
        return lambda: solve(stacked).view_as(l)

    return {
        "eager": lambda: _solve(l, unitriangular=True),
        "lastbit, substitution": lambda: partial(tri_inverse, l),
        "lastbit, doubling": lambda: partial(tri_inverse, l, method="doubling"),
        "FLA": fla,
        "copy": lambda: copying(l),
    }


# Ordinary, ill-conditioned, and so small that L and its inverse hold zeros of both signs.
_KINDS: tuple[Keywords, ...] = (
    {},
    {"similarity": 0.99, "beta_range": [0.9, 2.0]},
    {"beta_range": [0.0, 1e-44]},
)
_MODE = Mode(
    ours=partial(tri_inverse, method="torch"),
    eager=eager_inverse,
    draw=_draw,
    recorded=[Recorded({"count": count, **keys}) for count in (8, 9, 100) for keys in _KINDS],
    benchmarks=[Benchmark("inverse, 4096 of 64x64", {"count": 4096})],
    peers=_peers,
    # A matrix for each chunk of 64 tokens, in each of 32 heads.
    headline=lambda tokens: Headline("inverse", f"{tokens // 2} of 64x64", {"count": tokens // 2}),
)
INVERSE = Spec("tri_inverse", oracle.tri_inverse, cases.tri_inverse, (INVERT,), {"inverse": _MODE})
