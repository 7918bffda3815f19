"""Where two captures of the same tokens part."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lastbit._base.arrays import Array
from lastbit._base.compare import compare
from lastbit._ops.gdn.oracle import gated_delta_rule
from lastbit._ops.rope.oracle import rope

from . import case_file
from .case_file import Case, PathLike

RESULTS = "results"
"""The folder, within a capture, of what each call returned."""
_FILE = re.compile(r"(?P<site>.+\.(?:rope|gated_delta_rule))\.(?P<call>\d+)\.safetensors")
_PER_TOKEN = {"rope": ("q", "k", "cos", "sin"), "gated_delta_rule": ("q", "k", "v", "g", "beta")}


@dataclass(frozen=True)
class Parting:
    """The first place at which two runs differ."""

    layer: str
    op: str
    array: str
    """The input or result that differs there."""
    row: int
    """Of the first run's batch."""
    token: int
    head: int
    inputs_differ: bool
    """If so, the cause lies before this op. If not, the op gave two results for the same inputs."""
    errors: tuple[float, float] | None
    """Each run's relative L2 error in that row, against the oracle on the run's own inputs. None
    unless both captures hold results."""

    @property
    def nearer(self) -> int | None:
        """0 or 1, for the run whose results are nearer the oracle's."""
        if self.errors is None or self.errors[0] == self.errors[1]:
            return None
        return int(np.argmin(np.nan_to_num(self.errors, nan=np.inf)))

    def __str__(self) -> str:
        place = f"row {self.row}, token {self.token}, head {self.head}"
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


class _Run(NamedTuple):
    """The calls of one op in one layer, joined. Each array is [B, T, H, ...]."""

    first: Case
    inputs: dict[str, Array]
    results: dict[str, Array]

    def part(self, row: int, tokens: int) -> "_Run":
        def cut(arrays: dict[str, Array]) -> dict[str, Array]:
            return {name: x[row : row + 1, :tokens] for name, x in arrays.items()}

        state = self.first.inputs.get("initial_state")
        inputs = cut(self.inputs)
        if self.first.op == "gated_delta_rule":
            # It counts as an input of the first token.
            shape = (1, 1, *inputs["k"].shape[2:], inputs["v"].shape[3])
            inputs["initial_state"] = np.zeros(shape) if state is None else state[None, None, row]
        return _Run(self.first, inputs, cut(self.results))

    def error(self) -> float:
        """Of a `part`."""
        given: dict[str, Any] = dict(self.inputs)
        if self.first.op == "rope":
            given |= {name: given[name][:, :, 0] for name in ("cos", "sin")}
            recipe = case_file.captured_recipe(self.first) or {}
            keywords = case_file.with_recipe(given, recipe)
            true = dict(zip("qk", rope(**keywords, unsqueeze_dim=2, progress=False), strict=True))
        else:
            given["initial_state"] = given["initial_state"][:, 0]
            for name in ("use_qk_l2norm_in_kernel", "scale"):
                if name in self.first.inputs:
                    given[name] = self.first.inputs[name]
            true = {"out": gated_delta_rule(**given, progress=False)[0]}
        return max(compare(x, true[name]).rel_l2_error for name, x in self.results.items())


def _by_tokens(case: Case, name: str, x: Array) -> Array:
    """One call's array as [B, T, H, ...]."""
    if case.op == "gated_delta_rule":
        # HF's layer gives each value head a copy of its key head, which a port need not.
        return x.repeat(case.inputs["v"].shape[2] // x.shape[2], axis=2)
    if name in ("cos", "sin"):
        return np.broadcast_to(x, (len(case.inputs["q"]), *x.shape[-2:]))[:, :, None]
    return x.swapaxes(1, 2) if case.inputs.get("unsqueeze_dim", 1) in (1, -3) else x


def _joined(paths: list[Path]) -> _Run:
    cases = [case_file.load(path) for path in paths]
    for path, case in zip(paths, cases, strict=True):
        offsets = case.inputs.get("cu_seqlens")
        if (offsets is not None and len(offsets) > 2) or case.inputs["q"].ndim != 4:
            raise ValueError(f"{path}: got packed tokens, wanted one sequence in each row")
        if len(case.inputs["q"]) != len(cases[0].inputs["q"]):
            raise ValueError(f"{path}: got another batch than in the first call, wanted one run")

    def join(each: list[dict[str, Array]], names: tuple[str, ...]) -> dict[str, Array]:
        pairs = list(zip(cases, each, strict=True))
        return {x: np.concatenate([_by_tokens(c, x, y[x]) for c, y in pairs], 1) for x in names}

    inputs = join([case.inputs for case in cases], _PER_TOKEN[cases[0].op])
    files = [path.parent / RESULTS / path.name for path in paths]
    if not all(file.exists() for file in files):
        return _Run(cases[0], inputs, {})
    names = ("q", "k") if cases[0].op == "rope" else ("out",)
    returned = [case_file.read_tensors(file)[0] for file in files]
    for file, arrays in zip(files, returned, strict=True):
        if not arrays.keys() >= {*names}:
            raise ValueError(f"{file}: got the arrays {sorted(arrays)}, wanted {list(names)}")
    return _Run(cases[0], inputs, join(returned, names))


def _sites(name: str, directory: PathLike) -> dict[str, list[Path]]:
    """The files of each op in each layer, in the order of its calls."""
    found: dict[str, dict[int, Path]] = defaultdict(dict)
    for path in Path(directory).iterdir():
        if match := _FILE.fullmatch(path.name):
            found[match["site"]][int(match["call"])] = path
    if not found:
        raise ValueError(f"{name}: got no capture in {directory}, wanted lastbit.capture's folder")
    for site, calls in found.items():
        if missing := set(range(len(calls))) - calls.keys():
            raise ValueError(f"{name}: got no call {min(missing)} of {site}, wanted every call")
    return {site: [calls[i] for i in range(len(calls))] for site, calls in found.items()}


def _in_model_order(site: str) -> list[str | int]:
    """Layer 2 comes before layer 10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", site)]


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


def _row_pairs(a: _Run, b: _Run, rows: tuple[int, int] | None) -> list[tuple[int, int]]:
    batches = len(a.inputs["q"]), len(b.inputs["q"])
    if rows is None and batches[0] == batches[1]:
        return [(row, row) for row in range(batches[0])]
    if rows is None or not all(0 <= x < n for x, n in zip(rows, batches, strict=True)):
        raise ValueError(
            f"rows: got {rows}, wanted a row of each batch, of {batches[0]} and of {batches[1]}"
        )
    return [rows]


def _parting(a: _Run, b: _Run, rows: tuple[int, int] | None) -> Parting | None:
    tokens = min(run.inputs["q"].shape[1] for run in (a, b))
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
    decode steps. The layers and the leading tokens that both captures have are compared.

    Args:
        first, second: Folders that `lastbit.capture` wrote, best with `results=True`.
        rows: The row of each batch that holds the same tokens. By default the batches are equally
            large, and each row is compared with the same row.
    """
    a, b = _sites("first", first), _sites("second", second)
    if not (shared := sorted(a.keys() & b.keys(), key=_in_model_order)):
        raise ValueError(
            f"second: got layers such as {min(b)}, wanted some of the first's, such as {min(a)}"
        )
    for site in shared:
        if parting := _parting(_joined(a[site]), _joined(b[site]), rows):
            return parting
    return None
