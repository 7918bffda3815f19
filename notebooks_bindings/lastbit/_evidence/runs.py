"""The captured calls of one op in one layer, joined into one run of tokens."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from lastbit._base.arrays import Array
from lastbit._base.compare import compare
from lastbit._base.foreign import Keywords
from lastbit._ops.registry import SPECS
from lastbit._ops.rope.operators import Recipe

from . import case_file
from .case_file import Case

RESULTS = "results"
"""The folder, within a capture, of what each call returned."""

_VECTORS = ("weight", "q_weight", "k_weight", "inv_freq")
_STATES = ("initial_state", "state")

Arrays: TypeAlias = dict[str, Array]


def _as_it_is(case: Case, name: str, x: Array) -> Array:
    return x


def _rotated_by_tokens(case: Case, name: str, x: Array) -> Array:
    if name in ("cos", "sin"):
        return np.broadcast_to(x, (len(case.inputs["q"]), *x.shape[-2:]))[:, :, None]
    return x.swapaxes(1, 2) if case.inputs.get("unsqueeze_dim", 1) in (1, -3) else x


def _for_rope(given: Keywords) -> Keywords:
    return given | {name: given[name][:, :, 0] for name in ("cos", "sin")} | {"unsqueeze_dim": 2}


def _positions_by_tokens(case: Case, name: str, x: Array) -> Array:
    """M-RoPE's three positions of a token go on the last axis."""
    if name != "position_ids":
        return _rotated_by_tokens(case, name, x)
    by_axes = np.broadcast_to(x, (len(x) if x.ndim == 3 else 1, len(case.inputs["q"]), x.shape[-1]))
    return np.moveaxis(by_axes, 0, -1)[:, :, None]


def _for_positions(given: Keywords) -> Keywords:
    by_axes = np.moveaxis(given["position_ids"][:, :, 0], -1, 0)
    return given | {"position_ids": by_axes if len(by_axes) > 1 else by_axes[0], "unsqueeze_dim": 2}


def _rule_by_tokens(case: Case, name: str, x: Array) -> Array:
    """HF's layer gives each value head a copy of its key head, which a port need not."""
    return x.repeat(case.inputs["v"].shape[2] // x.shape[2], axis=2)


def _rule_start(given: Keywords) -> Arrays:
    state, shape = given.get("initial_state"), (*given["k"].shape[2:], given["v"].shape[3])
    return {"initial_state": np.zeros(shape) if state is None else state[0]}


def _conv_start(given: Keywords) -> Arrays:
    """Only the state's last W - 1 inputs are read."""
    weight, state, bias = given["weight"], given.get("state"), given.get("bias")
    past = weight.shape[1] - 1
    state = np.zeros((len(weight), past)) if state is None else state[0]
    return {
        "weight": weight,
        "bias": np.zeros(len(weight)) if bias is None else bias,
        "state": state[:, state.shape[1] - past :],
    }


def _gates_start(given: Keywords) -> Arrays:
    return {name: given[name].reshape(len(given["A_log"]), -1) for name in ("A_log", "dt_bias")}


def _weights(given: Keywords) -> Arrays:
    return {name: given[name][None] for name in _VECTORS if given.get(name) is not None}


class _Op(NamedTuple):
    per_token: tuple[str, ...]
    """The inputs that have an axis of tokens."""
    results: tuple[str, ...]
    ndim: int
    """Of the first of `per_token`, when each row holds one sequence."""
    by_tokens: Callable[[Case, str, Array], Array] = _as_it_is
    """Turns one of those inputs, or a result, into [B, T, H, ...]."""
    for_oracle: Callable[[Keywords], Keywords] = dict
    """The way back."""
    start: Callable[[Keywords], Arrays] = _weights
    """The parameters and the state of one row, as [H, ...]."""


OPS = {
    "causal_conv1d": _Op(
        ("x",),
        ("out",),
        3,
        lambda case, name, x: x.swapaxes(1, 2),
        lambda given: given | {"x": given["x"].swapaxes(1, 2)},
        _conv_start,
    ),
    "gdn_gates": _Op(("b", "a"), ("g", "beta"), 3, start=_gates_start),
    "gated_delta_rule": _Op(
        ("q", "k", "v", "g", "beta"), ("out",), 4, _rule_by_tokens, start=_rule_start
    ),
    "gated_rms_norm": _Op(("x", "gate"), ("out",), 4),
    "norm_rope": _Op(("q", "k", "cos", "sin"), ("q", "k"), 4, _rotated_by_tokens, _for_rope),
    "rope_positions": _Op(
        ("q", "k", "position_ids"), ("q", "k"), 4, _positions_by_tokens, _for_positions
    ),
    "rope": _Op(("q", "k", "cos", "sin"), ("q", "k"), 4, _rotated_by_tokens, _for_rope),
}
"""In the order in which a layer runs them."""


class Run(NamedTuple):
    """Each array is [B, T, H, ...]."""

    first: Case
    inputs: Arrays
    results: Arrays

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(next(iter(self.inputs.values())).shape)

    def part(self, row: int, tokens: int) -> "Run":
        """One row's leading tokens. Parameters and a state count as inputs of the first token."""

        def cut(arrays: Arrays) -> Arrays:
            return {name: x[row : row + 1, :tokens] for name, x in arrays.items()}

        given = self.first.inputs | cut(self.inputs)
        given |= {x: given[x][row : row + 1] for x in _STATES if given.get(x) is not None}
        start = {name: x[None, None] for name, x in OPS[self.first.op].start(given).items()}
        case = Case(self.first.op, self.first.label, given, self.first.notes)
        return Run(case, cut(self.inputs) | start, cut(self.results))

    def error(self) -> float:
        """Of a `part`: its largest relative L2 error, against the oracle on its own inputs."""
        op, oracle = OPS[self.first.op], SPECS[self.first.op].oracle
        recipe = case_file.captured_recipe(self.first) or {}
        given = case_file.with_recipe(op.for_oracle(self.first.inputs), recipe)
        known = inspect.signature(oracle).parameters.keys() - {"cu_seqlens"}
        known |= {*recipe, *(Recipe._fields if "recipe" in known else ())}
        true = oracle(**{name: x for name, x in given.items() if name in known}, progress=False)
        if self.first.op == "causal_conv1d":
            true = true.swapaxes(1, 2)
        named = dict(zip(op.results, true if isinstance(true, tuple) else (true,), strict=False))
        return max(compare(x, named[name]).rel_l2_error for name, x in self.results.items())


def joined(paths: list[Path], op_name: str) -> Run:
    cases, op = [case_file.load(path) for path in paths], OPS[op_name]
    lead = op.per_token[0]
    for path, case in zip(paths, cases, strict=True):
        if case.op != op_name or not case.inputs.keys() >= {*op.per_token}:
            got = f"{case.op} with {', '.join(case.inputs)}"
            raise ValueError(f"{path}: got {got}, wanted {op_name} with {', '.join(op.per_token)}")
        offsets = case.inputs.get("cu_seqlens")
        if (offsets is not None and len(offsets) > 2) or case.inputs[lead].ndim != op.ndim:
            raise ValueError(f"{path}: got packed tokens, wanted one sequence in each row")
        if case.inputs.get("state_indices") is not None:
            raise ValueError(f"{path}: got a pool of states, wanted each row's own state")
        if len(case.inputs[lead]) != len(cases[0].inputs[lead]):
            raise ValueError(f"{path}: got another batch than in the first call, wanted one run")

    def join(each: list[Arrays], names: tuple[str, ...]) -> Arrays:
        pairs = list(zip(cases, each, strict=True))
        given = [name for name in names if cases[0].inputs.get(name, True) is not None]
        return {x: np.concatenate([op.by_tokens(c, x, y[x]) for c, y in pairs], 1) for x in given}

    inputs = join([case.inputs for case in cases], op.per_token)
    files = [path.parent / RESULTS / path.name for path in paths]
    if not all(file.exists() for file in files):
        return Run(cases[0], inputs, {})
    returned = [case_file.read_tensors(file)[0] for file in files]
    for file, arrays in zip(files, returned, strict=True):
        if not arrays.keys() >= {*op.results}:
            raise ValueError(f"{file}: got the arrays {sorted(arrays)}, wanted {list(op.results)}")
    return Run(cases[0], inputs, join(returned, op.results))
