"""What the classes of each HF model type do that a config does not say.

scripts/rope_families.py finds it out, and writes families.json and families-newest.json.
"""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import NamedTuple

from lastbit._base.foreign import Fields
from lastbit._base.machine import versions
from lastbit._base.profiles import NEWEST_READ

# Top-level keys. A class reads the usual ones, and ignores the rare ones, unless its row says not.
USUAL_KEYS = ("rope_theta", "partial_rotary_factor", "head_dim", "rope_scaling", "rope_parameters")
RARE_KEYS = (
    *("rotary_emb_base", "rotary_pct", "rotary_dim", "qk_rope_head_dim", "n_embd", "n_embed"),
    *("n_head", "rope_local_base_freq", "global_rope_theta", "local_rope_theta"),
    *("compress_rope_theta", "swa_rope_theta"),
)


class Family(NamedTuple):
    defaults: Fields = {}  # noqa: RUF012
    names: Mapping[str, str] = {}
    """The class's own name for a key."""
    reads: Sequence[str] = ()
    ignores: Sequence[str] = ()
    layout: str = "half"
    always_whole: bool = False
    """Under the default type it rotates whole heads, whatever the partial factor."""
    fp64_angles: bool = False
    mrope: str | None = None
    mrope_section: Sequence[int] | None = None
    own_positions: bool = False
    """Its angles follow a scheme that lastbit does not have."""
    text: str | None = None
    """The type of the text model that it wraps."""

    def ignored_keys(self) -> list[str]:
        return [*self.ignores, *(key for key in (*RARE_KEYS, "alpha") if key not in self.reads)]


UNKNOWN = Family(reads=(*RARE_KEYS, "alpha"))
"""Its config is taken at its word."""


@functools.cache
def _rows(name: str) -> dict[str | None, Family]:
    rows = json.loads((resources.files(__package__) / name).read_bytes())
    return {model_type: Family(**row) for model_type, row in rows.items()}


@functools.cache
def newest_is_installed() -> bool:
    numbers = re.findall(r"\d+", versions("transformers").get("transformers", ""))
    return tuple(map(int, numbers)) >= NEWEST_READ


def family_of(model_type: str | None) -> Family:
    """As in transformers 5.17, unless only the newest release has it, or that one is installed."""
    usual, newest = (_rows(x).get(model_type) for x in ("families.json", "families-newest.json"))
    if model_type in ("gptj", "codegen"):  # they have no rotary embedding to probe
        return UNKNOWN._replace(layout="pair")
    if usual is None or (newest is not None and newest_is_installed()):
        return newest or UNKNOWN
    return usual
