"""Small seeded calls for the self-tests of the layer's ops, and the comparison of their results."""

from collections.abc import Sequence

import torch

from lastbit._base.arrays import Tensor
from lastbit._base.compare import compare

from ..sketch import laid_out, order_of
from .operators import Tensors

_TEST_SIZES = {"B": 2, "T": 11, "H": 3}


def _draws(shape: Sequence[int], generator: torch.Generator) -> list[Tensor]:
    """Ordinary values, tiny ones that show an epsilon, large ones that show a clamp or a
    threshold, and a mix of all sizes with zeros of both signs."""
    x = torch.randn(4, *shape, generator=generator)
    noise = torch.rand(2, *shape, generator=generator)
    return [x[0], x[1] / 1024, x[2] * 30, x[3] * 2 ** (24 * noise[0] - 14) * (noise[1] < 0.9)]


def seeded_like(tensors: Tensors, axes: Sequence[str], keep_ones: bool) -> list[Tensors]:
    """Small calls of the same kind. In `axes` a letter stands for an axis whose size may be
    changed, and a dot for one whose size is kept. A tensor without a letter is a parameter."""
    generator = torch.Generator().manual_seed(0)
    columns = []
    for x, letters in zip(tensors, axes, strict=True):
        if x is None:
            columns.append([None] * 4)
            continue
        drawn = _draws(small_shape(x, letters, keep_ones), generator)
        drawn = drawn if letters.strip(".") else drawn[:1] * 4
        columns.append([laid_out(y.to(x.dtype), order_of(x), x.device) for y in drawn])
    return list(zip(*columns, strict=True))


def small_shape(x: Tensor, letters: str, keep_ones: bool) -> tuple[int, ...]:
    return tuple(
        size if keep_ones and size == 1 else _TEST_SIZES.get(letter, size)
        for size, letter in zip(x.shape, letters.ljust(x.ndim, "."), strict=False)
    )


def same_bits(actual: Tensors, expected: Tensors) -> bool:
    return len(actual) == len(expected) and all(
        (x.dtype, x.shape) == (y.dtype, y.shape) and compare(x, y).equal
        for x, y in zip(actual, expected, strict=True)
    )
