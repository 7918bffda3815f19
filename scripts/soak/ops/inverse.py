"""The inverse that follows torch's solve."""

from collections.abc import Sequence

import torch
from draws import DTYPES, Call, Draws, Tensors

import lastbit as lb

SIZE = 64


def inverse(draws: Draws) -> Call:
    count = draws.count(draws.elements() // SIZE**2)
    dtype = draws.choice(DTYPES)
    magnitude = draws.choice((0.1, 0.1, 0.5, 1e-10, 1e-30, 1e-43))
    density = draws.choice((1, 1, 0.13, 0.01))

    def eager(x: Tensors) -> Sequence[torch.Tensor]:
        identity = torch.eye(SIZE, device="cuda")
        system = identity + x["l"].float().tril(-1)
        solved = torch.linalg.solve_triangular(system, identity.expand_as(system), upper=False)
        return [solved.to(dtype)]

    return Call(
        f"{count=}",
        f"{dtype} {magnitude=} {density=}",
        count * SIZE**2,
        lambda: {"l": draws.normal((count, SIZE, SIZE), dtype, magnitude, density)},
        lambda x: [lb.tri_inverse(x["l"], method="torch")],
        eager,
        finite_only=True,
    )


DRAWS = {"inverse": inverse}
