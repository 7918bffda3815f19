"""The random choices that every op's calls are made of."""

import importlib
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lastbit._base.eager import body_of

Tensors = dict[str, torch.Tensor]
Function = Callable[[Tensors], Sequence[torch.Tensor]]

DTYPES = (torch.bfloat16, torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Call:
    shape: str
    details: str
    """The other choices that were made."""
    elements: int
    """Of eager's largest tensor."""
    inputs: Callable[[], Tensors]
    ours: Function
    eager: Function
    finite_only: bool = False
    """Whether eager's bits are promised only where all its results are finite."""


def eager_function(name: str, family: str = "qwen3_5") -> Callable[..., Sequence[torch.Tensor]]:
    """HF's own code, without the wrapper that calls FLA wherever that is installed."""
    module = f"transformers.models.{family}.modeling_{family}"
    return body_of(getattr(importlib.import_module(module), name))


class Draws(random.Random):
    """Kernels are picked by thresholds, and those lie at powers of two more often than not."""

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def size(self, most: int, least: int = 1) -> int:
        """Evenly on a log scale. Half of the sizes are a power of two, or beside one."""
        exponent = self.uniform(math.log2(max(least, 1)), math.log2(most + 1))
        if self.chance(0.5):
            return int(2**exponent)
        return min(max(2 ** round(exponent) + self.choice((-1, 0, 0, 1)), 1), most)

    def count(self, most: int) -> int:
        """A size that is often near `most`, so that a limit drawn as huge gives a huge call."""
        return self.size(most, most // 4 if self.chance(0.6) else 1)

    def elements(self) -> int:
        """A limit for a call's size: mostly small, for many shapes, and now and then huge."""
        return 1 << self.choices((20, 23, 25, 27, 29), weights=(30, 30, 34, 3, 3))[0]

    def factors(self, product: int, *limits: int) -> list[int]:
        """One factor within each limit, and then the rest of `product`."""
        factors = []
        for limit in limits:
            divisors = [n for n in range(1, min(limit, product) + 1) if product % n == 0]
            factors.append(self.choice(divisors))
            product //= factors[-1]
        return [*factors, product]

    def normal(
        self, shape: Sequence[int], dtype: torch.dtype, scale: float = 1, density: float = 1
    ) -> torch.Tensor:
        """All but a share `density` of the values are zeros, of both signs."""
        generator = torch.Generator("cuda").manual_seed(self.getrandbits(63))
        x = torch.randn(*shape, device="cuda", generator=generator)
        if density < 1:
            x *= torch.rand(*shape, device="cuda", generator=generator) < density
        return (x if scale == 1 else x * scale).to(dtype)
