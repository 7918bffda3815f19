"""Measures a table's magnitude, and each pair's frequency and position axis, from its entries."""

from collections.abc import Callable, Iterable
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


def _positions_followed(table: Table) -> str:
    """The position that each wrong token is turned for, if the frequencies are right. The slowest
    pair gives it roughly, and each faster one corrects it."""
    true, order = table.positions[:, 0], np.argsort(table.frequencies)
    if (table.positions != true[:, None]).any():
        return ""
    found = np.full(len(true), np.nan)
    for guess in (0.0 * true, 1.0 * true):
        for entry in order[table.frequencies[order] > 0]:
            frequency = table.frequencies[entry]
            guess = guess + _turn(table.got[:, entry], guess * frequency) / frequency
        off = np.abs(_turn(table.got, guess[:, None] * table.frequencies))
        found = np.where((off <= 3 * table.noise.max(0)).all(1), guess, found)
    moved = np.flatnonzero(np.abs(found - true) > 0.1)
    if np.isnan(found).any() or not len(moved):
        return ""
    moved = moved[np.argsort(true[moved], kind="stable")]
    shown = dict.fromkeys(moved[[0, len(moved) // 3, 2 * len(moved) // 3, -1]])
    examples = ", ".join(f"{true[i]} as {round(found[i], 1) + 0:.10g}" for i in shown)
    return f"The frequencies are right, but it reads the position {examples}"


def _magnitude(table: Table) -> str:
    got, wanted = (float(np.median(np.abs(x))) for x in (table.got, table.wanted))
    text = f"cos and sin have a magnitude of {got:.5g}, not {wanted:.5g}"
    for power, words in ((2, "the square"), (0.5, "the root"), (-1, "the reciprocal")):
        if abs(got / wanted**power - 1) <= table.noise.min() < abs(wanted**power - 1):
            text += f": {words} of the true one"
    return text


def _relation(table: Table, frequencies: Array, wrong: Array, noise: Array) -> str:
    """How the wrong frequencies follow from the true ones, if in some simple way."""
    found, true = frequencies[wrong], table.frequencies[wrong]
    if len(wrong) <= 2:
        return ""
    gaps = np.abs(found[:, None] - table.frequencies)
    if (gaps.min(1) <= noise[wrong]).all():
        pairs = zip(wrong[:4], gaps.argmin(1), strict=False)
        return "Each is another entry's: " + ", ".join(f"{i} has {j}'s" for i, j in pairs)
    if np.ptp(ratios := found / true) < 0.01 * abs(ratios[0]):
        return f"Each is {np.median(ratios):.4g} times the true one"
    if (found > 0).all() and np.ptp(powers := np.log(found) / np.log(true)) < 0.01 * abs(powers[0]):
        return (
            f"Each is the true one to the power {np.median(powers):.4g}, as from another theta or "
            "another divisor in its exponent"
        )
    return ""


def label_of(
    table: Table,
    rope_type: str,
    axes: Array | None,
    from_config: Callable[[Array, Array], Iterable[str]],
) -> Label | None:
    """`rope_type` is given if only that type fails. `from_config` says what it can of the measured
    frequencies, given those and their noise."""
    magnitudes = np.abs(table.got) / np.abs(table.wanted)
    gain = float(np.median(magnitudes))
    if not (np.abs(magnitudes / gain - 1) <= table.noise).all():
        return None
    too_large = abs(gain - 1) > table.noise.min()
    magnitude = _magnitude(table)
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
    if not steady and (text := _positions_followed(table)):
        return Label("indexing", "positions misread", text + also)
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
    if frequencies[found].any():
        noise = 2 * table.noise.max(0) / table.positions.max(0).clip(1)
        more = [_relation(table, frequencies, found, noise), *from_config(frequencies, noise)]
        text = ". ".join(filter(None, [text, *more]))
    else:
        text = f"Of {len(wrong)}, {_entries(found)} never turn: {examples}"
    return Label("formula", f"{rope_type} frequencies".strip(), text + also)
