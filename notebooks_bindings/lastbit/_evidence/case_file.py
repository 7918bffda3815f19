"""One case in one safetensors file: arrays as tensors, and the other inputs as JSON metadata."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import numpy as np
import safetensors
import safetensors.numpy

from lastbit._base.arrays import Array, dtype_name, is_tensor, to_numpy
from lastbit._base.files import replacing
from lastbit._base.foreign import Fields, Keywords
from lastbit._ops.registry import SPECS

PathLike: TypeAlias = str | os.PathLike[str]

FORMAT = "lastbit-case"
VERSION = 1


@dataclass(frozen=True, eq=False)
class Case:
    """The inputs of one call of an op.

    Attributes:
        op: The op's name.
        label: Free text. In a captured case it is the layer's name.
        inputs: The call's keywords, with contiguous NumPy arrays.
        notes: What the writer adds. The checker keeps here how to replay a failure.
    """

    op: str
    label: str
    inputs: Keywords = field(repr=False)
    notes: Keywords = field(default_factory=dict, repr=False)


def captured_recipe(case: Case) -> Keywords | None:
    """How the model that `lastbit.capture` took a case from departs from lastbit's defaults."""
    if "recipe" not in case.notes:
        return None
    if not isinstance(case.notes["recipe"], dict):
        raise ValueError("case: got one of a RoPE that no recipe matches, wanted a known one")
    return dict(case.notes["recipe"])


def with_recipe(inputs: Fields, recipe: Fields) -> Keywords:
    """The keywords under which lastbit's own function computes what the model did."""
    keywords = {**inputs, **recipe}
    if keywords.pop("halved", False):
        keywords |= {x: inputs[x][..., : inputs[x].shape[-1] // 2] for x in ("cos", "sin")}
    return keywords


def write_tensors(
    path: Path, tensors: Mapping[str, Array], metadata: dict[str, str] | None = None
) -> None:
    # safetensors takes an array's memory as it lies, whatever its strides.
    dense = {name: np.asarray(to_numpy(x), order="C") for name, x in tensors.items()}
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(dense, metadata))


def read_tensors(path: Path, of_a_case: bool = False) -> tuple[dict[str, Array], dict[str, str]]:
    if not path.is_file():
        got = "a folder" if path.is_dir() else "no such file"
        raise FileNotFoundError(f"{path}: got {got}, wanted a safetensors file")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            if of_a_case:  # before a model's weights are read by mistake
                check_format(path, file.metadata() or {}, FORMAT, VERSION)
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path}: got a truncated or unreadable file ({error}), wanted a safetensors file"
        ) from None


def check_format(path: Path, header: Fields, name: str, newest: int) -> None:
    """Refuses another format than `name`, and a version that this release cannot know."""
    if header.get("format") != name:
        raise ValueError(f"{path}: got the format {header.get('format')!r}, wanted {name!r}")
    version = str(header.get("version"))
    if not version.isdecimal() or not 1 <= int(version) <= newest:
        raise ValueError(
            f"{path}: got version {version} of {name}, wanted at most {newest}; "
            "a newer lastbit may read it"
        )


def write(path: PathLike, case: Case) -> Path:
    if not isinstance(case.label, str):
        raise TypeError(f"label: got {type(case.label).__name__}, wanted a string")
    tensors, options = {}, {}
    for name, x in case.inputs.items():
        if not isinstance(name, str):
            raise TypeError(f"case: got the key {name!r}, wanted an argument's name")
        if is_tensor(x) or isinstance(x, np.ndarray):
            tensors[name] = x
            continue
        if name.endswith("dtype") and x is not None:
            options[name] = dtype_name(x, f"case[{name!r}]")
            continue
        options[name] = x.item() if isinstance(x, np.generic) else x
        try:
            json.dumps(options[name])
        except TypeError:
            raise TypeError(
                f"case[{name!r}]: got {type(x).__name__}, wanted an array or a JSON value"
            ) from None
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "op": case.op,
        "label": case.label,
        "order": json.dumps(list(case.inputs)),
        "options": json.dumps(options),
        "notes": json.dumps(case.notes),
    }
    # safetensors 0.4 cannot read back a file without a tensor. `load` passes over this one.
    write_tensors(Path(path), tensors or {"no arrays": np.zeros(1, np.uint8)}, metadata)
    return Path(path)


def save(path: PathLike, op: str, case: Fields, *, label: str = "") -> Path:
    """Writes a case, a dict of keywords as the generators give it, and returns the path.

    Arrays may be NumPy's or torch's, on any device; their bits are kept and their strides are not.
    """
    if op not in SPECS:
        raise ValueError(f"op: got {op!r}, wanted one of {', '.join(SPECS)}")
    if not isinstance(case, Mapping):
        raise TypeError(f"case: got {type(case).__name__}, wanted a dict of keywords")
    return write(path, Case(op, label, dict(case)))


def load(path: PathLike) -> Case:
    """Reads a case that `save` wrote."""
    path = Path(path)
    tensors, metadata = read_tensors(path, of_a_case=True)
    try:
        values = tensors | json.loads(metadata["options"])
        inputs = {name: values[name] for name in json.loads(metadata["order"])}
        return Case(metadata["op"], metadata["label"], inputs, dict(json.loads(metadata["notes"])))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path}: got a damaged case ({type(error).__name__}: {error}), "
            "wanted one from lastbit.cases.save"
        ) from None
