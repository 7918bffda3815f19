"""Runs a user's torch code in FP64, though it spells out narrower dtypes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lastbit._base.foreign import Fields, Foreign, Function

_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)
_DEFAULTS = threading.RLock()  # torch's default dtype and its random state belong to the process


def _widened(x: Foreign) -> Foreign:
    if type(x) in (list, tuple):
        return type(x)(map(_widened, x))
    if isinstance(x, torch.dtype):
        return torch.float64 if x.is_floating_point else torch.complex128 if x.is_complex else x
    if isinstance(x, torch.Tensor):
        return x.to(_widened(x.dtype))
    return x


class _InFloat64(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self,
        fn: Function,
        _types: object,
        arguments: tuple[object, ...] = (),
        keywords: Fields | None = None,
    ) -> object:
        fn = torch.Tensor.double if fn in _CASTS else fn
        return fn(*_widened(arguments), **{n: _widened(x) for n, x in (keywords or {}).items()})


@contextmanager
def plain_torch(dtype: torch.dtype = torch.float32, seed: int = 0) -> Iterator[None]:
    """On the CPU with this default dtype and seed, whatever the user's program has set."""
    with (
        _DEFAULTS,
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.inference_mode(False),
    ):
        torch.default_generator.manual_seed(seed)
        before = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(before)


@contextmanager
def in_float64() -> Iterator[None]:
    with plain_torch(torch.float64), _InFloat64():
        yield
