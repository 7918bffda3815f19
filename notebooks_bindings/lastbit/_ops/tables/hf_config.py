"""Opens an HF config, in whatever form it comes, without transformers."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from lastbit._base.foreign import Fields, Foreign, Keywords

from .families import Family, family_of


class HfConfig(Protocol):
    model_type: str


ConfigLike: TypeAlias = HfConfig | Fields | str | os.PathLike[str]
"""An HF config object, a dict, or the path of a config.json or of its folder."""

MAX_FILE_BYTES = 16 << 20
# Their nulls mean a model without RoPE, hidden_size / num_attention_heads, and False.
_NULL_MATTERS = ("rope_theta", "head_dim", "truncate")
_DTYPE_KEYS = ("dtype", "torch_dtype")
"""Many a config has them only at its top level."""
_TEXT_KEYS = ("text_config", "thinker_config", "llm_config", "language_config")


class TextModel(NamedTuple):
    model_type: str | None
    family: Family
    """`UNKNOWN` for a model type that lastbit does not know, or for none."""
    fields: Keywords
    """What the config itself says, less its nulls."""
    nulls: frozenset[str]
    built: bool
    """Whether it is an HF object, whose class has already filled it in."""


def text_model(config: ConfigLike) -> TextModel:
    """The language model's part of a config."""
    fields = _fields_of(_read(Path(config)) if isinstance(config, str | os.PathLike) else config)
    model_type = _model_type(fields, None)
    for _ in range(len(_TEXT_KEYS)):
        key = next((key for key in _TEXT_KEYS if fields.get(key) is not None), None)
        if key is not None:
            config = fields[key]
            outer, fields = fields, _fields_of(config, key)
            if not any(map(fields.get, _DTYPE_KEYS)):
                fields = {**fields, **{name: outer[name] for name in _DTYPE_KEYS if name in outer}}
            model_type = _model_type(fields, model_type)
    nulls = frozenset(key for key, value in fields.items() if value is None)
    built = not isinstance(config, Mapping | str | os.PathLike)
    fields = without_nulls("config", fields)
    return TextModel(model_type, family_of(model_type), fields, nulls, built)


def without_nulls(name: str, fields: object) -> Keywords:
    """A null stands for a key's default, except in the keys of `_NULL_MATTERS`."""
    if not isinstance(fields, Mapping):
        raise TypeError(f"{name}: got {fields!r:.80}, wanted a dict")
    return {
        key: value for key, value in fields.items() if value is not None or key in _NULL_MATTERS
    }


def mentions(fields: Fields, key: str) -> bool:
    """Whether `key` is at the top level or, if it is `alpha`, among the parameters."""
    parameters = (fields.get("rope_scaling"), fields.get("rope_parameters"))
    return key in fields or (key == "alpha" and "'alpha'" in str(parameters))


def number(name: str, value: object) -> float:
    if value is None:
        raise ValueError(f"{name}: got nothing or null in the config, wanted a number")
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"{name}: got {value!r:.80}, wanted a number")
    if not -(2.0**127) < value < 2.0**127:
        raise ValueError(f"{name}: got {value!r:.80}, wanted a number in FP32's range")
    return float(value)


def count(name: str, value: object, least: int = 1) -> int:
    """JSON writers differ on whether 4096 is 4096.0."""
    if not (found := number(name, value)).is_integer() or found < least:
        raise ValueError(f"{name}: got {value!r}, wanted a whole number of at least {least}")
    return int(found)


def _model_type(fields: Fields, outer: str | None) -> str | None:
    """A wrapper's type stands for that of its text model."""
    name = fields.get("model_type") or outer
    if name is not None and not isinstance(name, str):
        raise TypeError(f"model_type: got {name!r:.80}, wanted a string")
    return family_of(name).text or name


def _read(path: Path) -> Keywords:
    path = path.expanduser()
    if path.is_dir():
        path /= "config.json"
    if not path.exists():
        raise FileNotFoundError(
            f"config: got {path}, which does not exist, wanted a config.json or its folder"
        )
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"config: got {path}, of over 16 MiB, wanted a config.json")
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"config: got {path} ({error}), wanted valid JSON") from None
    if not isinstance(fields, dict):
        raise ValueError(f"config: got a {type(fields).__name__} in {path}, wanted a JSON object")
    return fields


def _fields_of(config: Foreign, name: str = "config") -> Fields:
    if not isinstance(config, Mapping):
        if not hasattr(config, "__dict__") or not hasattr(config, "model_type"):
            raise TypeError(
                f"{name}: got {type(config).__name__}, wanted an HF config, a dict, or the path "
                "of a config.json"
            )
        # to_dict() copies deeply, which takes longer than the tables do.
        own = config.to_dict() if getattr(config, "is_heterogeneous", False) else vars(config)
        return {"model_type": config.model_type, "per_layer_config": {}, **own}
    return config
