"""RoPE's tables, as the checker sees them."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lastbit import oracle
from lastbit._base.arrays import Array, is_tensor, numpy_dtype
from lastbit._ops.tables.call import rope_tables
from lastbit.checker._bounds import UNIT_ROUNDOFF
from lastbit.checker._contract import PRECISIONS
from lastbit.checker._examination import Examination
from lastbit.checker._kernel import parameters_of
from lastbit.checker._op import Alternative, Label, Need, Op, named, size_traits
from lastbit.checker._trial import Arrays, Fault, Outcome, Reading, Trial

from . import suite as tables_suite

_TYPES = ("linear", "dynamic", "yarn", "longrope", "llama3", "proportional")
_NARROW_ANGLE = 2.0**-6  # position, frequency and product, each rounded to BF16, stay within it

# entry, value, kind, name, text
_SLIPS = (
    ("layout", "half", "convention", "table layout", "Pair i fills the entries i and i + R/2"),
    ("layout", "adjacent", "convention", "table layout", "Pair i fills the entries 2i and 2i + 1"),
    ("layout", "pair", "convention", "table layout", "The tables have one entry for each pair"),
    ("order", "swapped", "formula", "cos and sin swapped", "cos and sin have changed places"),
    ("order", "negated", "convention", "direction", "The sine is negated"),
    ("positions", "next", "indexing", "position offset", "Positions count from 1"),
    ("positions", "counted", "indexing", "positions ignored", "It counts tokens from 0 instead"),
    ("positions", "one row", "indexing", "rows", "Every row takes the first row's positions"),
    ("mrope", "time", "convention", "M-RoPE axes", "The time position serves for all three axes"),
    ("mrope", "swapped", "convention", "M-RoPE axes", "Height and width have changed places"),
    ("mrope", "other", "convention", "M-RoPE axes", "Blocks and interleaving are confused"),
    ("scaling", "ignored", "formula", "scaling ignored", "The rope_type has no effect"),
    ("theta", 1e4, "formula", "theta ignored", "rope_theta is always 10000"),
)


class _Polar(NamedTuple):
    """A kernel's tables over the true ones, as complex numbers, each [row, token, entry]."""

    gain: Array
    turn: Array
    angle: Array
    """The true angle, unwrapped."""
    noise: Array
    """How far a sound kernel's gain or turn may be off."""


class RopeTables(Op):
    name = "rope_tables"
    outputs = ("cos", "sin")
    read_only = ("position_ids",)
    default_dtypes = ("float32", "bfloat16")
    limits = ("sizes",)
    stretch = 1
    standard = dict.fromkeys(("order", "positions", "mrope", "scaling", "theta")) | {
        "layout": "half"
    }
    conventions: ClassVar[Mapping[str, tuple[Any, ...]]] = {"layout": ("half", "adjacent", "pair")}
    features: ClassVar[Mapping[str, Need]] = {
        **dict.fromkeys((*_TYPES, "mrope", "mrope_interleaved", "partial_width"), Need.OPTIONAL),
        "batches": Need.REQUIRED,
        "odd_sizes": Need.PIECEMEAL,
        "strides": Need.PIECEMEAL,
    }
    recipes: ClassVar[Mapping[str, str]] = {
        "hf-hopper": "those of lastbit.rope_tables, which are HF's steps on Hopper"
    }
    eager_recipes = ("hf-hopper",)
    hardships: ClassVar[Mapping[str, Label]] = {
        "long": Label("angle precision", "long positions", "at long positions"),
        "partial": Label("convention", "rotary width", "with a partial_rotary_factor"),
        "mrope": Label("convention", "M-RoPE axes", "with three position axes"),
        **{name: Label("formula", name, f"with the rope_type {name}") for name in _TYPES},
    }

    def validate(self) -> None:
        for size, width in self.contract.sizes:
            if width % 2 or not 8 <= width <= size:
                raise ValueError(
                    f"sizes: got a rotary width of {width}, wanted an even 8 to {size}"
                )

    def suite(self) -> Iterator[Trial]:
        for dtype in self.contract.dtypes:
            yield from tables_suite.suite(self, dtype)

    def axes(self, name: str, inputs: Arrays) -> str:
        return "-bt"[-inputs[name].ndim :] if name == "position_ids" else "bt-"

    def adopt(self, inputs: Arrays) -> tuple[Arrays, str]:
        if not isinstance(inputs["config"], dict):
            raise TypeError(f"config: got {type(inputs['config']).__name__}, wanted a dict")
        positions = np.atleast_2d(np.asarray(inputs["position_ids"]))
        return {"config": inputs["config"], "position_ids": positions}, self.contract.dtypes[0]

    def invoke(self, fn: Callable[..., Any], arguments: Arrays, trial: Trial) -> Arrays:
        positions, options = arguments["position_ids"], {}
        if "dtype" in parameters_of(fn):
            options["dtype"] = numpy_dtype(trial.dtype)
            if is_tensor(positions):
                import torch

                options["dtype"] = getattr(torch, trial.dtype)
        return named(fn(copy.deepcopy(arguments["config"]), positions, **options), self.outputs)

    def truth(self, trial: Trial) -> Arrays:
        return self.model(trial, self.declared)

    def twin(self, trial: Trial, recipe: str) -> Arrays:
        tables = rope_tables(**trial.inputs, dtype=trial.dtype, layout=self.declared["layout"])
        return named(tables, self.outputs)

    def baselines(self, trial: Trial, precision: str) -> Iterator[Arrays]:
        yield self.twin(trial, self.eager_recipes[0])
        # FP32 angles that err by an ulp of the largest, which is the position itself.
        cos, sin = self.reference(trial).truth.values()
        slip = self._positions(trial)[..., None] * 2.0**-23
        for results in (
            {"cos": cos - slip * sin, "sin": sin + slip * cos},
            {"cos": cos, "sin": sin},
        ):
            yield {name: x.astype(numpy_dtype(precision)) for name, x in results.items()}

    def _positions(self, trial: Trial) -> Array:
        positions = np.abs(trial.inputs["position_ids"])
        return positions.max(0) if positions.ndim == 3 else positions

    def classes(self, dtype: str) -> tuple[str, ...]:
        return PRECISIONS[PRECISIONS.index(dtype) :]

    def _as_read(self, trial: Trial, reading: Reading) -> tuple[dict[str, Any], Array]:
        """The config and the positions that a kernel with this reading goes by."""
        config, positions = trial.inputs["config"], trial.inputs["position_ids"]
        changes: dict[str, Any] = {}
        if reading["scaling"]:
            changes["rope_type"] = "default"
        if reading["theta"]:
            changes["rope_theta"] = reading["theta"]
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        given = config.get(key) or {}
        if reading["mrope"] == "other":
            changes["mrope_interleaved"] = not given.get("mrope_interleaved")
        elif reading["mrope"] and positions.ndim == 3:
            positions = positions[[0, 0, 0] if reading["mrope"] == "time" else [0, 2, 1]]
        positions = {
            "next": positions + 1,
            "counted": np.broadcast_to(np.arange(positions.shape[-1]), positions.shape),
            "one row": np.broadcast_to(positions[..., :1, :], positions.shape),
        }.get(reading["positions"], positions)
        return config | {key: given | changes} if changes else config, positions

    def model(self, trial: Trial, reading: Reading) -> Arrays:
        config, positions = self._as_read(trial, reading)
        cos, sin = oracle.rope_tables(config, positions, layout=reading["layout"], progress=False)
        orders = {"swapped": (sin, cos), "negated": (cos, -sin)}
        return named(orders.get(reading["order"], (cos, sin)), self.outputs)

    def alternatives(self, outcomes: Mapping[str, Outcome]) -> list[Alternative]:
        return [Alternative(*slip) for slip in _SLIPS]

    def traits(self, trial: Trial) -> Iterator[Label]:
        yield from super().traits(trial)
        yield from size_traits(self.reference(trial).truth["cos"].shape[-1], "rotary width")

    def _polar(self, outcome: Outcome, reading: Reading) -> _Polar | None:
        trial = outcome.trial
        wanted = self.model(trial, reading)
        got = {n: x.astype(np.float64) for n, x in outcome.results.items() if n in wanted}
        if [x.shape for x in got.values()] != [x.shape for x in wanted.values()]:
            return None
        ratio = (got["cos"] + 1j * got["sin"]) / (wanted["cos"] + 1j * wanted["sin"])
        positions = self._positions(trial)[..., None]
        config, seq_len = self._as_read(trial, reading)[0], int(positions.max()) + 1
        at_1 = oracle.rope_tables(config, [[1]], layout=reading["layout"], seq_len=seq_len)
        if at_1[0].shape[-1] != ratio.shape[-1]:
            return None
        narrowest = max(UNIT_ROUNDOFF.get(x.dtype.name, 0) for x in outcome.results.values())
        noise = 4 * (max(narrowest, UNIT_ROUNDOFF[trial.dtype]) + positions * 2.0**-23)
        return _Polar(np.abs(ratio), np.angle(ratio), positions * np.arctan2(*at_1[::-1]), noise)

    def diagnose(self, examination: Examination) -> Iterator[Fault]:
        """Splits each failure into a wrong magnitude and wrong angles."""
        found: dict[tuple[str, str], list[tuple[Outcome, str]]] = {}
        for outcome in examination.open:
            if polar := self._polar(outcome, examination.reader.reading):
                rope_type = outcome.trial.family if outcome.trial.family in _TYPES else ""
                single_axis = outcome.trial.inputs["position_ids"].ndim == 2
                for kind, name, text in _polar_faults(polar, rope_type, single_axis):
                    found.setdefault((kind, name), []).append((outcome, text))
        # A fault of the plain tables shows under every scaling too, and is named once.
        for kind, name in list(found):
            if (general := (kind, name.partition(" ")[2])) in found:
                found[general] += found.pop((kind, name))
        narrow = found.get(("angle precision", "narrow angles"), [])
        if narrow and all(o.trial.family in _TYPES for o, _ in narrow):  # a slightly wrong formula
            del found["angle precision", "narrow angles"]
        if ("formula", "frequencies") in found:  # cases without position 1 cannot show the rate
            examination.settle(examination.open)
        for (kind, name), failures in found.items():
            yield examination.fault(kind, name, failures[0][1], [o for o, _ in failures])

    def clue(self, outcome: Outcome) -> str:
        positions, sin = outcome.trial.inputs["position_ids"], outcome.results.get("sin")
        if sin is None or sin.shape[:2] != positions.shape:
            return ""
        same = (sin[0, 1:] == sin[0, :-1]).all(-1) & (np.diff(positions[0]) == 1)
        first = positions[0, :-1][same][:1]
        return "".join(f"The positions {p} and {p + 1} get the same row" for p in first)


def _polar_faults(polar: _Polar, rope_type: str, single_axis: bool) -> Iterator[Label]:
    finite = np.isfinite(polar.gain)
    gain = float(np.median(polar.gain[finite])) if finite.any() else np.nan
    if not (np.abs(polar.gain / gain - 1) <= polar.noise)[finite].all() or not finite.any():
        return
    if abs(gain - 1) > polar.noise.min():
        name = f"{rope_type} magnitude".strip()
        yield Label("formula", name, f"cos and sin are {gain:.4g} times as large as they should be")
    off = np.abs(polar.turn) > polar.noise
    if not off.any():
        return
    if (np.abs(polar.turn) <= _NARROW_ANGLE * polar.angle + polar.noise)[finite].all():
        share = (np.abs(polar.turn) / polar.angle)[off].max()
        text = (
            f"Angles are off by up to {share:.1g} of their size, as when positions, frequencies or "
            "their product pass through BF16, FP16 or TF32"
        )
        yield Label("angle precision", "narrow angles", text)
    elif single_axis and (rates := _rates(polar)) is not None:
        wrong = np.flatnonzero(off.any((0, 1)))
        furthest = wrong[np.argmax(np.abs(rates[wrong] - 1))]
        text = (
            f"{len(wrong)} of {len(rates)} entries, from {wrong[0]} on, turn at another rate: "
            f"entry {furthest} at {rates[furthest]:.4g} times the true one"
        )
        yield Label("formula", f"{rope_type} frequencies".strip(), text)


def _rates(polar: _Polar) -> Array | None:
    """Each entry's frequency over the true one, if position 1 predicts the next few positions."""
    turn, angle, noise = polar.turn[0], polar.angle[0], polar.noise[0]
    positions = np.rint(angle.max(-1) / np.min(angle.max(-1), where=angle.any(-1), initial=np.inf))
    near = (positions > 1) & (positions <= 7)
    if not near.any() or not (positions == 1).any():
        return None
    one = np.argmax(positions == 1)
    residual = np.angle(np.exp(1j * (turn[near] - positions[near, None] * turn[one])))
    allowed = 8 * noise[near] + _NARROW_ANGLE * angle[near]
    return 1 + turn[one] / angle[one] if (np.abs(residual) <= allowed).all() else None
