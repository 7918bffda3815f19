"""RoPE's tables under other readings of the config and the positions."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from lastbit import oracle
from lastbit._base.arrays import Array, numpy_dtype
from lastbit._ops.tables.config import read_rope_config
from lastbit.checker._readings import Alternative, Reading
from lastbit.checker._trial import Arrays

from .suite import YARN_VARIANTS, Config

_NARROW = ("angle precision", "narrow angles")
# entry, value, kind, name, text
_SLIPS = (
    ("layout", "half", "convention", "table layout", "Pair i fills the entries i and i + R/2"),
    ("layout", "adjacent", "convention", "table layout", "Pair i fills the entries 2i and 2i + 1"),
    ("layout", "pair", "convention", "table layout", "The tables have one entry for each pair"),
    ("order", "swapped", "formula", "cos and sin swapped", "cos and sin have changed places"),
    ("order", "negated", "convention", "direction", "The sine is negated"),
    ("positions", "next", "indexing", "position offset", "Each position is taken 1 too high"),
    ("positions", "previous", "indexing", "position offset", "Each position is taken 1 too low"),
    ("positions", "counted", "indexing", "positions ignored", "It counts tokens from 0 instead"),
    ("positions", "from first", "indexing", "positions ignored", "It counts on from the first one"),
    ("positions", "one row", "indexing", "rows", "Every row takes the first row's positions"),
    ("mrope", "time", "convention", "M-RoPE axes", "The time position serves for all three axes"),
    ("mrope", "swapped", "convention", "M-RoPE axes", "Height and width have changed places"),
    ("mrope", "blocks", "convention", "M-RoPE axes", "Interleaved sections are taken as blocks"),
    ("mrope", "interleaved", "convention", "M-RoPE axes", "Blocks are taken as interleaved"),
    ("scaling", "ignored", "formula", "scaling ignored", "The rope_type has no effect"),
    ("theta", 1e4, "formula", "theta ignored", "rope_theta is always 10000"),
    ("width", "whole", "convention", "rotary width", "partial_rotary_factor has no effect"),
    (
        "width",
        "exponent",
        "convention",
        "rotary width",
        "The exponents go by the whole head's size",
    ),
    *(
        (f"narrow {what}", dtype, *_NARROW, f"The {what} are rounded to {dtype}")
        for what in ("positions", "frequencies", "angles")
        for dtype in ("bfloat16", "float16")
    ),
)
# How a kernel may find the length that dynamic and longrope scale for.
_LENGTHS = {
    "short": "It never scales for a long sequence",
    "long": "It scales for max_position_embeddings, whatever the positions",
    "tokens": "It takes the number of tokens for the length, not the greatest position plus 1",
    "greatest": "It takes the greatest position for the length, without adding 1",
    "plus 2": "It takes the length 1 too long, as >= does in place of >",
}
_MAGNITUDE_KEYS = ("mscale", "attention_factor")
_ORIGINAL = "original_max_position_embeddings"
_TWINS = (
    ("beta_fast", "beta_slow"),
    ("short_factor", "long_factor"),
    ("mscale", "mscale_all_dim"),
)
NUMBERS = {
    "linear": ("factor",),
    "dynamic": ("seq_len", "factor", "max_position_embeddings"),
    "yarn": ("factor", _ORIGINAL, "beta_fast", "beta_slow"),
    "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "proportional": ("factor",),
}
"""Beside rope_theta, those that set each type's frequencies. A reading's "number" replaces one."""


class Pairs(NamedTuple):
    """What the tables are made of. The arrays have one column for each entry."""

    positions: Array
    frequencies: Array
    magnitude: float


def parameters_of(config: Config) -> Config:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return dict(given) if isinstance(given, dict) else {}


def alternatives(config: Config) -> Iterator[Alternative]:
    yield from (Alternative(*slip) for slip in _SLIPS)
    given = parameters_of(config)
    rope_type = given.get("rope_type", "")
    for feature, keys in YARN_VARIANTS.items():
        if keys[0] in given:
            name = f"{rope_type} {'magnitude' if keys[0] in _MAGNITUDE_KEYS else 'frequencies'}"
            text = f"The config's {' and '.join(keys)} go{'' if keys[1:] else 'es'} unread"
            remedy = f"If it is not meant to read that, declare lacks={[feature]}."
            remedy *= rope_type == "yarn"
            yield Alternative(f"unread {keys[0]}", keys, "formula", name, text, remedy)
    name = f"{rope_type} frequencies"
    for twins in _TWINS:
        if twins[0] in given:
            text = f"The config's {' and '.join(twins)} have changed places"
            yield Alternative("twins", twins, "formula", f"{rope_type} keys swapped", text)
    if _ORIGINAL in given:
        text = f"It takes max_position_embeddings for {_ORIGINAL}"
        yield Alternative(f"unread {_ORIGINAL}", (_ORIGINAL,), "formula", name, text)
    if rope_type == "yarn":
        text = f"The factor goes unread, for the ratio of max_position_embeddings to {_ORIGINAL}"
        yield Alternative("unread factor", ("factor",), "formula", name, text)
    if rope_type in ("dynamic", "longrope"):
        for value, text in _LENGTHS.items():
            yield Alternative("length", value, "formula", f"{rope_type} length", text)


def _config_as_read(config: Config, reading: Reading) -> Config:
    given, config = parameters_of(config), dict(config)
    before = dict(given)
    for entry, keys in reading.items():
        if entry.startswith("unread") and isinstance(keys, tuple):
            optional = "factor" not in keys or given.get("rope_type") == "yarn"
            given = {key: x for key, x in given.items() if key not in keys or not optional}
    if isinstance(twins := reading.get("twins"), tuple) and given.keys() >= set(twins):
        given |= {twins[0]: given[twins[1]], twins[1]: given[twins[0]]}
    if isinstance(number := reading.get("number"), tuple):
        (config if number[0] == "max_position_embeddings" else given)[number[0]] = number[1]
    if "scaling" in reading:
        given["rope_type"] = "default"
    if "theta" in reading:
        given["rope_theta"] = reading["theta"]
    if "width" in reading and given.get("rope_type") != "longrope":
        given["partial_rotary_factor"] = 1
    if reading.get("mrope") in ("blocks", "interleaved"):
        given["mrope_interleaved"] = reading["mrope"] == "interleaved"
    if given != before:
        config["rope_scaling" if config.get("rope_scaling") else "rope_parameters"] = given
    return config


def _positions_as_read(positions: Array, reading: Reading) -> Array:
    if positions.ndim == 3 and reading.get("mrope") in ("time", "swapped"):
        positions = positions[[0, 0, 0] if reading["mrope"] == "time" else [0, 2, 1]]
    counted = np.arange(positions.shape[-1])
    read: Array = {
        "next": positions + 1,
        "previous": positions - 1,
        "counted": counted,
        "from first": positions[..., :1] + counted,
        "one row": positions[..., :1, :],
    }.get(str(reading.get("positions")), positions)
    return np.broadcast_to(read, positions.shape)


def _narrowed(reading: Reading, what: str, x: Array) -> Array:
    dtype = reading.get(f"narrow {what}")
    return x.astype(np.float32).astype(numpy_dtype(dtype)).astype(np.float64) if dtype else x


def pairs_of(inputs: Arrays, reading: Reading) -> Pairs:
    config = _config_as_read(inputs["config"], reading)
    positions = _positions_as_read(inputs["position_ids"], reading)
    greatest = int(positions.max())
    length = {
        "short": 0,
        "long": config.get("max_position_embeddings"),
        "tokens": positions.shape[-1],
        "greatest": greatest,
        "plus 2": greatest + 2,
    }.get(str(reading.get("length")), greatest + 1)
    if isinstance(number := reading.get("number"), tuple) and number[0] == "seq_len":
        length = number[1]
    assert isinstance(length, int)
    layout = str(reading["layout"])
    tables = partial(
        oracle.rope_tables, config, layout=layout, seq_len=max(length, 0), progress=False
    )
    # At position 1 the angle is the frequency. Only the entries that follow an axis turn with it.
    units = np.eye(3, dtype=np.int64)[:, None] if positions.ndim == 3 else np.ones((1, 1), np.int64)
    cos, sin = (x[0] for x in tables(units))
    angles = np.arctan2(sin, cos)
    axis = np.abs(angles).argmax(0)
    by_entry = np.moveaxis(positions.reshape(len(angles), *positions.shape[-2:])[axis], 0, -1)
    pairs = Pairs(by_entry, angles.sum(0), float(np.hypot(cos, sin).max()))
    if reading.get("width") == "exponent":
        kept = read_rope_config(inputs["config"]).width // 2
        whole = len(axis) // (1 if layout == "pair" else 2)
        pair = np.arange(len(axis)) // 2 if layout == "adjacent" else np.arange(len(axis)) % whole
        return Pairs(
            pairs.positions[..., pair < kept], pairs.frequencies[pair < kept], pairs.magnitude
        )
    return pairs


def model(inputs: Arrays, reading: Reading) -> Arrays:
    positions, frequencies, magnitude = pairs_of(inputs, reading)
    angles = _narrowed(reading, "positions", positions) * _narrowed(
        reading, "frequencies", frequencies
    )
    angles = _narrowed(reading, "angles", angles)
    cos, sin = magnitude * np.cos(angles), magnitude * np.sin(angles)
    orders = {"swapped": (sin, cos), "negated": (cos, -sin)}
    cos, sin = orders.get(str(reading.get("order")), (cos, sin))
    return {"cos": cos, "sin": sin}
