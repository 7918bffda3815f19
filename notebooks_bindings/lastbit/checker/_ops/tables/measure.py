"""Measures a table's magnitude, and each pair's frequency and position axis, from its entries."""

from typing import NamedTuple

import numpy as np

from lastbit._base.arrays import Array
from lastbit.checker._op import Label, ranges

_NARROW_ANGLE = 2.0**-6  # position, frequency and product, each rounded to BF16, stay within it
_AXES = ("time", "height", "width")


class Table(NamedTuple):
    """Every array but the first has a row for each token, and a column for each entry."""

    frequencies: Array
    positions: Array
    """The position that each entry should follow."""
    wanted: Array
    """cos + i sin."""
    got: Array
    noise: Array
    """How far a sound kernel's entry may be off, relative to its magnitude."""


def _turn(x: Array, angles: Array) -> Array:
    """The angle by which x is ahead of these."""
    return np.angle(x * np.exp(-1j * angles))


def _measured_frequencies(table: Table) -> Array:
    """An angle is only known up to whole turns. So the positions are taken from the smallest up,
    and each corrects the frequency that the earlier ones gave."""
    found = table.frequencies.copy()
    order = np.argsort(table.positions, axis=0, kind="stable")
    positions, got = (np.take_along_axis(x, order, 0) for x in (table.positions, table.got))
    for position, entry in zip(positions, got, strict=True):
        found += np.where(position > 0, _turn(entry, position * found) / position, 0)
    return found


def _entries(indices: Array) -> str:
    return f"entr{'ies' if len(indices) > 1 else 'y'} {ranges(indices)}"


def _axes_followed(table: Table, axes: Array, wrong: Array) -> str:
    """Which of M-RoPE's positions each wrong entry follows; `axes` is [3, token]."""
    candidates = dict(zip((f"the {name} position" for name in _AXES), axes, strict=True))
    candidates["no position, and never turn"] = 0 * axes[0]
    texts = []
    for name, positions in candidates.items():
        fits = (
            np.abs(_turn(table.got, positions[:, None] * table.frequencies)) <= table.noise
        ).all(0)
        if len(found := np.flatnonzero(fits & wrong)):
            texts.append(f"{_entries(found)} follow {name}")
            wrong = wrong & ~fits
    return "" if wrong.any() else "Against the config, " + "; ".join(texts)


def label_of(table: Table, rope_type: str, axes: Array | None) -> Label | None:
    """`rope_type` is given if only that type fails."""
    magnitudes = np.abs(table.got) / np.abs(table.wanted)
    gain = float(np.median(magnitudes))
    if not (np.abs(magnitudes / gain - 1) <= table.noise).all():
        return None
    too_large = abs(gain - 1) > table.noise.min()
    magnitude = (
        f"cos and sin have a magnitude of {np.median(np.abs(table.got)):.5g}, "
        f"not {np.median(np.abs(table.wanted)):.5g}"
    )
    angles = table.positions * table.frequencies
    off = np.abs(_turn(table.got, angles))
    wrong = np.asarray((off > table.noise).any(0))
    if not wrong.any():
        return Label("formula", f"{rope_type} magnitude".strip(), magnitude) if too_large else None
    also = f". Also, {magnitude}" if too_large else ""
    if axes is not None and (text := _axes_followed(table, axes, wrong)):
        return Label("convention", "M-RoPE axes", text + also)

    frequencies = _measured_frequencies(table)
    # The largest position sets the frequency, so its noise reaches the smaller ones.
    steady = (np.abs(_turn(table.got, table.positions * frequencies)) <= 3 * table.noise).all()
    slight = (off <= _NARROW_ANGLE * angles + table.noise).all()
    if slight and not (steady and (rope_type or (off > 2**-8 * angles + table.noise).any())):
        share = (off / angles)[off > table.noise].max()
        text = (
            f"Angles are off by up to {share:.1g} of their size, as when positions, frequencies or "
            "their product pass through BF16, FP16 or TF32"
        )
        return Label("angle precision", "narrow angles", text + also)
    if not steady or len(table.got) < 4:
        return None
    found = np.flatnonzero(wrong)
    shown = dict.fromkeys(found[[0, len(found) // 2, -1]])
    examples = ", ".join(
        f"entry {i} has {frequencies[i]:.5g} for {table.frequencies[i]:.5g}" for i in shown
    )
    text = f"Of {len(wrong)}, {_entries(found)} turn at other frequencies: {examples}"
    ratios = frequencies[found] / table.frequencies[found]
    if not frequencies[found].any():
        text = f"Of {len(wrong)}, {_entries(found)} never turn: {examples}"
    elif len(found) > 2 and np.ptp(ratios) < 0.01 * abs(ratios[0]):
        text += f". Each is {np.median(ratios):.4g} times the true one"
    elif len(found) > 2 and (frequencies[found] > 0).all():
        powers = np.log(frequencies[found]) / np.log(table.frequencies[found])
        if np.ptp(powers) < 0.01 * abs(powers[0]):
            text += (
                f". Each is the true one to the power {np.median(powers):.4g}, as from another "
                "theta or another divisor in its exponent"
            )
    return Label("formula", f"{rope_type} frequencies".strip(), text + also)
