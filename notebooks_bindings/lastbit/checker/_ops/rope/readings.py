"""The ways to read RoPE: HF's, other conventions, and known slips."""

from collections.abc import Hashable, Iterator, Mapping
from itertools import starmap

import numpy as np

from lastbit._base.arrays import Array
from lastbit.checker._readings import POSITIVE, Alternative, Fit, Open, Reading, factor_fit
from lastbit.checker._trial import Arrays

STANDARD: Reading = {
    "pairing": "half",
    "table": "lane",
    "rotated": "front",
    "negate_sin": False,
    "layout": "bhsd",
    "q_factor": 1,
    "k_factor": 1,
}

CONVENTIONS: Mapping[str, tuple[Hashable, ...] | Open] = {
    "pairing": ("half", "adjacent", "adjacent_to_half"),
    "table": ("lane", "pair", "doubled", "first_half", "even"),
    "rotated": ("front", "back"),
    "negate_sin": (False, True),
    "layout": ("bhsd", "bshd"),
    "q_factor": POSITIVE,
    "k_factor": POSITIVE,
}

HALF_WIDTH_TABLES = ("pair", "doubled")

# entry, value, kind, name, text
_SLIPS = (
    ("pairing", "half", "convention", "pairing", "Lane i is paired with lane i + R/2"),
    ("pairing", "adjacent", "convention", "pairing", "Neighbouring lanes are paired"),
    ("pairing", "adjacent_to_half", "convention", "pairing", "Neighbours are written to halves"),
    ("table", "lane", "convention", "table layout", "Each lane takes its own table entry"),
    ("table", "first_half", "convention", "table layout", "Pair i takes table entry i"),
    ("table", "even", "convention", "table layout", "Pair i takes table entry 2i"),
    ("rotated", "front", "convention", "rotary width", "The first lanes turn, not the last"),
    ("rotated", "back", "convention", "rotary width", "The last lanes turn, not the first"),
    ("negate_sin", True, "convention", "direction", "It turns the other way"),
    ("negate_sin", False, "convention", "direction", "It turns the other way"),
    ("tables", "swapped", "formula", "cos and sin swapped", "cos and sin have changed places"),
    ("tables", "one token", "indexing", "position offset", "Every token takes the first angles"),
    ("partner", "plus", "formula", "sign", "Neither member of a pair negates its partner"),
    ("partner", "minus", "formula", "sign", "Both members of a pair negate their partner"),
    ("partner", "stale", "formula", "in-place hazard", "The second member reads the new first"),
    ("skipped", "q", "formula", "not rotated", "q is not rotated"),
    ("skipped", "k", "formula", "not rotated", "k is not rotated"),
    ("skipped", "qk", "formula", "not rotated", "Neither q nor k is rotated"),
)


def alternatives(full_width_tables: bool) -> Iterator[Alternative | Fit]:
    yield from (x for x in starmap(Alternative, _SLIPS) if full_width_tables or x.entry != "table")
    yield factor_fit("k_factor", "scale", "k is")
    yield factor_fit("q_factor", "scale", "q is")


def members(width: int, adjacent: bool) -> tuple[Array, Array]:
    """The lanes of each pair's first and second member."""
    pairs = np.arange(width // 2)
    return (2 * pairs, 2 * pairs + 1) if adjacent else (pairs, pairs + width // 2)


def width_of(inputs: Arrays, reading: Reading) -> int:
    return int(inputs["cos"].shape[-1]) * (2 if reading["table"] in HALF_WIDTH_TABLES else 1)


def model(inputs: Arrays, reading: Reading, head_axis: int) -> Arrays:
    width, size = width_of(inputs, reading), inputs["q"].shape[-1]
    read = members(width, reading["pairing"] != "half")
    written = members(width, reading["pairing"] == "adjacent")
    pairs = np.arange(width // 2)
    entries = {
        "lane": written,
        "doubled": (written[0] // 2, written[1] // 2),
        "even": (2 * pairs, 2 * pairs),
    }.get(str(reading["table"]), (pairs, pairs))
    if max(entries[1], default=0) >= inputs["cos"].shape[-1]:
        return {}

    def table(name: str) -> list[Array]:
        x = inputs[name].astype(np.float64)
        if reading.get("tables") == "one token":
            x = x[:, :1]
        return [np.expand_dims(x, head_axis)[..., member] for member in entries]

    cos, sin = map(table, ("sin", "cos") if reading.get("tables") == "swapped" else ("cos", "sin"))
    signs = {"plus": (1, 1), "minus": (-1, -1)}.get(str(reading.get("partner")), (-1, 1))
    turn = -1 if reading["negate_sin"] else 1
    start = 0 if reading["rotated"] == "front" else size - width
    results = {}
    for name in "qk":
        y = inputs[name].astype(np.float64)
        if name not in str(reading.get("skipped", "")):
            a, b = (y[..., start + member] for member in read)
            first = a * cos[0] + turn * signs[0] * b * sin[0]
            partner = first if reading.get("partner") == "stale" else a
            y[..., start + written[0]] = first
            y[..., start + written[1]] = b * cos[1] + turn * signs[1] * partner * sin[1]
        results[f"{name}_out"] = y * reading[f"{name}_factor"]
    return results
