"""What every oracle shares: its settings, and the trip to the CPU and back."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from lastbit._base.arrays import Array, DTypeLike, dtype_name, on_device_of, to_cpu
from lastbit._base.foreign import Foreign
from lastbit._base.progress import Progress, reporting
from lastbit._torch.state import refuse_tracers

Answer: TypeAlias = Foreign
"""Arrays of the caller's own kind, arranged as the op's results are, or an `Estimate` of them."""


class Estimate(NamedTuple):
    """An oracle's usual result, and FP64 arrays in the same arrangement with its own absolute error
    before the rounding to `dtype`."""

    value: Answer
    error: Answer


class Settings(NamedTuple):
    precision: int
    dtype: DTypeLike
    estimate_error: bool
    progress: Progress | None


def on_cpu(argument: Foreign) -> Foreign:
    """An array, or a record with its arrays, on the CPU."""
    if hasattr(argument, "_fields"):
        return argument._make(map(on_cpu, argument))
    refuse_tracers(argument)
    return to_cpu(argument)


def evaluate(
    oracle: Callable[..., tuple[tuple[Array, ...], tuple[Array, ...]]],
    like: Array | None,
    settings: Settings,
    *arguments: object,
    arrange: Callable[..., object] = lambda *results: results if len(results) > 1 else results[0],
) -> Answer:
    """Runs one of the module's oracles, and puts the results on the device of `like`."""
    dtype = dtype_name("float64" if settings.dtype is None else settings.dtype)
    with reporting(settings.progress or False, oracle.__name__.replace("_", " ")) as report:
        results = oracle(*map(on_cpu, arguments), settings._replace(dtype=dtype, progress=report))
    value, error = (arrange(*(on_device_of(like, x) for x in arrays)) for arrays in results)
    return Estimate(value, error) if settings.estimate_error else value
