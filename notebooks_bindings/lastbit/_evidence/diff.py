"""Where two captures of the same tokens part."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lastbit._base.arrays import Array

from .case_file import PathLike
from .runs import OPS, Run, joined

_FILE = re.compile(rf"(?P<layer>.+)\.(?P<op>{'|'.join(OPS)})\.(?P<call>\d+)\.safetensors")


class _Site(NamedTuple):
    layer: str
    op: str

    def __str__(self) -> str:
        return f"{self.layer}.{self.op}"

    def in_model_order(self) -> tuple[list[str | int], int]:
        """Layer 2 comes before layer 10."""
        parts = re.split(r"(\d+)", self.layer)
        return [int(part) if part.isdecimal() else part for part in parts], [*OPS].index(self.op)


@dataclass(frozen=True)
class Parting:
    """The first place at which two runs differ.

    Attributes:
        layer, op: Where it is in the model.
        array: The input or result that differs there.
        row: Of the first run's batch.
        token, head: Counted from 0. The convolution has no heads, so there `head` is the channel.
        inputs_differ: If so, the cause lies before this op. If not, the op gave two results for the
            same inputs.
        errors: Each run's relative L2 error in that row, against the oracle on the run's own
            inputs. None unless both captures hold results.
    """

    layer: str
    op: str
    array: str
    row: int
    token: int
    head: int
    inputs_differ: bool
    errors: tuple[float, float] | None

    @property
    def nearer(self) -> int | None:
        """0 or 1, for the run whose results are nearer the oracle's."""
        if self.errors is None or self.errors[0] == self.errors[1]:
            return None
        return int(np.argmin(np.nan_to_num(self.errors, nan=np.inf)))

    def __str__(self) -> str:
        unit = "channel" if self.op == "causal_conv1d" else "head"
        place = f"row {self.row}, token {self.token}, {unit} {self.head}"
        lines = [
            f"The runs part in {self.layer}, at {self.op}: {place}.",
            f"Its input {self.array} already differs, so the cause lies before it."
            if self.inputs_differ
            else f"Its inputs are the same so far, and its result {self.array} differs.",
        ]
        if self.errors is not None:
            who = "Neither" if self.nearer is None else ("The first", "The second")[self.nearer]
            first, second = self.errors
            lines.append(
                f"{who} is nearer the oracle: the errors are {first:.4g} and {second:.4g}."
            )
        return "\n".join(lines)


def _sites(name: str, directory: PathLike) -> dict[_Site, list[Path]]:
    """The files of each op in each layer, in the order of its calls."""
    found: dict[_Site, dict[int, Path]] = defaultdict(dict)
    for path in Path(directory).iterdir():
        if match := _FILE.fullmatch(path.name):
            found[_Site(match["layer"], match["op"])][int(match["call"])] = path
    if not found:
        raise ValueError(f"{name}: got no capture in {directory}, wanted lastbit.capture's folder")
    for site, calls in found.items():
        if missing := set(range(len(calls))) - calls.keys():
            raise ValueError(f"{name}: got no call {min(missing)} of {site}, wanted every call")
    return {site: [calls[i] for i in range(len(calls))] for site, calls in found.items()}


def _first_place(a: dict[str, Array], b: dict[str, Array]) -> tuple[int, int, str] | None:
    """The token and head at which an array of one row first differs in its value, and its name."""
    places = []
    for name in [name for name in a if name in b]:
        x, y = (np.asarray(z[name][0], np.float64) for z in (a, b))
        if x.shape != y.shape:
            raise ValueError(f"{name}: got {list(x.shape)} and {list(y.shape)}, wanted one shape")
        differs = (x.view(np.int64) != y.view(np.int64)) & ~(np.isnan(x) & np.isnan(y))
        if len(found := np.argwhere(differs.any(tuple(range(2, x.ndim))))):
            places.append((int(found[0, 0]), int(found[0, 1]), name))
    return min(places, key=lambda place: place[:2], default=None)


def _row_pairs(a: Run, b: Run, rows: tuple[int, int] | None) -> list[tuple[int, int]]:
    batches = a.shape[0], b.shape[0]
    if rows is None and batches[0] == batches[1]:
        return [(row, row) for row in range(batches[0])]
    if rows is None or not all(0 <= x < n for x, n in zip(rows, batches, strict=True)):
        raise ValueError(
            f"rows: got {rows}, wanted a row of each batch, of {batches[0]} and of {batches[1]}"
        )
    return [rows]


def _parting(a: Run, b: Run, rows: tuple[int, int] | None) -> Parting | None:
    tokens = min(run.shape[1] for run in (a, b))
    found = []
    for row, other in _row_pairs(a, b, rows):
        x, y = a.part(row, tokens), b.part(other, tokens)
        for of_results, place in enumerate(
            [_first_place(x.inputs, y.inputs), _first_place(x.results, y.results)]
        ):
            if place:  # at one token, the inputs come before the results
                found.append(((place[0], of_results, row), place, x, y))
    if not found:
        return None
    (_, of_results, row), (token, head, array), x, y = min(found, key=lambda each: each[0])
    errors = (x.error(), y.error()) if x.results and y.results else None
    return Parting(a.first.label, a.first.op, array, row, token, head, not of_results, errors)


def diff_captures(
    first: PathLike, second: PathLike, *, rows: tuple[int, int] | None = None
) -> Parting | None:
    """The first layer, op, token and head at which two captures differ; None if they never do.

    Each layer's calls are joined in order, so a training pass lines up with a prefill and its
    decode steps. The layers, ops and leading tokens that both captures have are compared, and a
    layer's ops in the order in which it runs them.

    Args:
        first, second: Folders that `lastbit.capture` wrote, best with `results=True`.
        rows: The row of each batch that holds the same tokens. By default the batches are equally
            large, and each row is compared with the same row.
    """
    a, b = _sites("first", first), _sites("second", second)
    if not (shared := sorted(a.keys() & b.keys(), key=_Site.in_model_order)):
        raise ValueError(
            f"second: got layers such as {min(b)}, wanted some of the first's, such as {min(a)}"
        )
    for site in shared:
        if parting := _parting(joined(a[site], site.op), joined(b[site], site.op), rows):
            return parting
    return None
