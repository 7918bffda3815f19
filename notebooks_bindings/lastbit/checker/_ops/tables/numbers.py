"""Fits the number in a config that would give a kernel's measured frequencies."""

import math
from collections.abc import Iterator

import numpy as np

from lastbit._base.arrays import Array
from lastbit._ops.tables.config import read_rope_config
from lastbit.checker._op import ranges
from lastbit.checker._readings import Reading
from lastbit.checker._trial import Arrays

from . import slips

_OCTAVES = 12
_REFINEMENTS = 10


def _fitted(
    inputs: Arrays, reading: Reading, key: str, given: float, measured: Array, noise: Array
) -> float | None:
    """A search on ever finer grids of the number's logarithm, since a ramp's ends are steps."""

    def off(number: float) -> Array:
        changed = {**reading, "number": (key, round(number) if isinstance(given, int) else number)}
        try:
            return np.abs(slips.pairs_of(inputs, changed).frequencies - measured) / noise
        except ValueError:  # no config can have that number
            return np.full(measured.shape, np.inf)

    def distance(number: float) -> float:
        return float(np.nan_to_num(np.log1p(off(number)).sum(), nan=math.inf))

    best = min((given * 2.0**i for i in range(-_OCTAVES, _OCTAVES + 1)), key=distance)
    for level in range(1, _REFINEMENTS + 1):
        best = min((best * 2 ** (i / 3**level) for i in (0, -1, 1, -2, 2)), key=distance)
    typed = [2.0 ** round(math.log2(best)), *(float(f"{best:.{n}g}") for n in range(1, 7))]
    return next((number for number in typed if off(number).max() <= 1), None)


def sentences(inputs: Arrays, reading: Reading, measured: Array, noise: Array) -> Iterator[str]:
    """What the measured frequencies, each known to within its noise, say of the config."""
    config = read_rope_config(inputs["config"], positions=inputs["position_ids"])
    for key in (*slips.NUMBERS.get(config.rope_type, ()), "rope_theta"):
        given = getattr(config, key)
        if (found := _fitted(inputs, reading, key, given, measured, noise)) is not None:
            subject = "the sequence's length" if key == "seq_len" else key
            yield f"They are what the config gives if {subject} is {found:.10g}, not {given:.10g}"
            return
    if config.rope_type in ("default", "proportional"):
        return
    unscaled = slips.pairs_of(inputs, {**reading, "scaling": "ignored"}).frequencies
    true = slips.pairs_of(inputs, reading).frequencies

    def scaled_by(frequencies: Array, divisor: float) -> str:
        found = np.flatnonzero(np.abs(frequencies - unscaled / divisor) <= noise)
        return ranges(found) if len(found) else "none"

    yield (
        f"The entries left unscaled are {scaled_by(measured, 1)}, and should be "
        f"{scaled_by(true, 1)}; those divided by the whole factor are "
        f"{scaled_by(measured, config.factor)}, and should be {scaled_by(true, config.factor)}"
    )
