"""RoPE from positions, as the checker sees it.

It is the tables' op followed by a rotation, so it has the tables' cases and readings. A kernel's
tables are measured from its results, and diagnosed as tables are.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from lastbit import oracle
from lastbit._base.arrays import Array
from lastbit._base.foreign import Foreign, Function
from lastbit._ops.positions.spec import POSITIONS
from lastbit._ops.rope.call import rope
from lastbit._ops.tables.config import read_rope_config
from lastbit._ops.tables.hf_config import ConfigLike
from lastbit.checker._op import COutput, Inquiry, Label, Need, Op, named
from lastbit.checker._ops import simple
from lastbit.checker._ops.rope import readings as rope_readings
from lastbit.checker._ops.rope.op import Rope
from lastbit.checker._ops.simple import SimpleOp, widened
from lastbit.checker._ops.tables import slips, suite
from lastbit.checker._ops.tables.op import RopeTables, angle_noise, ignored_spelling
from lastbit.checker._readings import Alternative, Reading
from lastbit.checker._reference import MULTIPLE, UNIT_ROUNDOFF, Baseline
from lastbit.checker._suite import common
from lastbit.checker._suite.factors import Blame, Choice, Factor, Level, Settings, size_of
from lastbit.checker._trial import GRADIENT, UPSTREAM, Arrays, Outcome, Trial

_PAIRINGS = {
    "half": "Lane i is paired with lane i + R/2",
    "adjacent": "Neighbouring lanes are paired",
}
_FAR = 32767
"""Only at such a position does a slow pair's wrong frequency outgrow BF16's rounding of q."""
_ROUNDINGS = 3
"""Rounded tables, products and a sum put an element off by at most so many units of its pair."""


def _as_complex(x: Array, pairs: int, reading: Reading) -> Array:
    first, second = rope_readings.members(2 * pairs, reading["pairing"] == "adjacent")
    return widened(x[..., first]) + 1j * widened(x[..., second])


def _with_pairs(x: Array, pairs: Array, reading: Reading) -> Array:
    """x with complex numbers in the place of its rotated lanes."""
    x = widened(x)
    first, second = rope_readings.members(2 * pairs.shape[-1], reading["pairing"] == "adjacent")
    x[..., first], x[..., second] = pairs.real, pairs.imag
    return x


class RopePositions(SimpleOp):
    spec = POSITIONS
    telltales = ({"q", "config"},)
    c_outputs = (COutput("q_out", "q"), COutput("k_out", "k"))
    outputs = ("q_out", "k_out")
    positional = ("q", "k", "position_ids", "config")
    differentiable = ("q", "k")
    read_only = ("position_ids",)
    # A lane counts as a head, so that each is a tile of its own: the noise in a fast pair's angle
    # would hide a slow pair that never turns.
    letters = dict.fromkeys(("q", "k", *outputs), "b-th")
    nouns = {"h": "lane", "-": "head"}
    stretch = 1
    limits = ("sizes", "heads")
    standard = {"pairing": "half"}
    conventions = {"pairing": tuple(_PAIRINGS)}
    features = {
        **RopeTables.features,
        "model_layout": Need.REQUIRED,
        "shared_positions": Need.OPTIONAL,
        "gradients": Need.OPTIONAL,
    }
    recipes = {name: f"lastbit.rope_tables, then {Rope.recipes[name]}" for name in ("step", "wide")}
    eager_recipes = ("step",)
    extras = (
        *RopeTables.extras,
        *simple.EXTRAS,
        {"backward": "yes", "scaling": "yarn"},
        {"backward": "yes", "size": "256x64"},
    )
    suspects = {
        "outputs": outputs,
        "q": ("q",),
        "k": ("k",),
    }

    @cached_property
    def _tables(self) -> RopeTables:
        return RopeTables(replace(self.contract, conventions=(("layout", "pair"),)))

    def validate(self) -> None:
        self._tables.validate()

    @classmethod
    def like(cls, config: ConfigLike) -> dict[str, object]:
        return Rope.like(config)

    def factors(self) -> Iterator[Factor]:
        for factor in suite.factors(self):
            if factor.name == "layout":
                transposed = "q and k transposed in memory, as HF passes them"
                yield common.layouts(
                    common.strided("swapped", transposed, "model_layout"), far=False
                )
            elif isinstance(factor, Choice) and factor.name in ("scaling", "mrope"):
                usual, *others = factor.levels
                far = (replace(level, needs={"reach": _FAR}) for level in others)
                yield replace(factor, levels=(usual, *far))
            else:
                yield factor
            if factor.name == "rows":
                yield common.heads(self.contract.heads)
        text, blame = "when all rows share their positions", Blame("indexing", "shared positions")
        shared = Level("shared", text, blame, ("batches", "shared_positions"))
        yield Choice("positions", (Level("by-row"), shared))
        yield from common.backward()

    def fits(self, settings: Settings) -> bool:
        alone = settings["positions"] == "shared" and settings["rows"] == 1
        return self._tables.allows(settings) and not alone

    def cost(self, settings: Settings) -> float:
        return self._tables.cost(settings) * (1 + int(settings["heads"]))

    def draw(self, settings: Settings) -> Arrays:
        rows, heads, tokens = (int(settings[name]) for name in ("rows", "heads", "tokens"))
        key_heads = heads // 2 if heads % 2 == 0 else heads
        counts = zip("qk", self.contract.heads or (heads, key_heads), strict=True)
        how = {"dtype": settings["dtype"], "scale": 0.5}
        size = size_of(settings)[0]
        case = {n: self.random(settings, n, (rows, h, tokens, size), **how) for n, h in counts}
        shared: Settings = {"rows": 1} if settings["positions"] == "shared" else {}
        return case | self._tables.build({**settings, **shared})

    def axes(self, name: str, inputs: Arrays) -> str:
        return self.letters.get(name) or self._tables.axes(name, inputs)

    def reach(self, trial: Trial) -> dict[str, int]:
        rows, heads = trial.inputs["q"].shape[:2]
        return self._tables.reach(self._of_tables(trial)) | {"rows": rows, "heads": heads}

    def adopt(self, inputs: Arrays) -> tuple[Arrays, str]:
        for name in "qk":
            self.check_axes(name, inputs[name])
        return {n: inputs[n] for n in "qk"} | self._tables.adopt(inputs)[0], inputs["q"].dtype.name

    def layout_of(self, trial: Trial, name: str) -> str:
        return Op.layout_of(self, trial, name)

    def shrinkable(self, trial: Trial) -> str:
        return "bt"

    def invoke(self, fn: Function, arguments: Arrays, trial: Trial) -> Arrays:
        q, k, positions, config = (arguments[name] for name in self.positional)
        returned = fn(q, k, positions, copy.deepcopy(config))
        return named(
            (q, k) if returned is None and self.contract.inplace else returned, self.outputs
        )

    def declines(self, feature: str, outcome: Outcome, call: Callable[[Trial], Outcome]) -> str:
        return ignored_spelling(self, feature, outcome, call) or super().declines(
            feature, outcome, call
        )

    def _of_tables(self, trial: Trial) -> Trial:
        return replace(trial, inputs={n: trial.inputs[n] for n in ("config", "position_ids")})

    def _rotated(self, rotate: Function, trial: Trial, tables: Arrays, **how: Foreign) -> Arrays:
        arrays = (trial.inputs["q"], trial.inputs["k"], *tables.values())
        rotated = rotate(*arrays, table="pair", pairing=self.declared["pairing"], **how)
        return named(rotated, self.outputs)

    def forward(self, trial: Trial) -> Arrays:
        tables = self._tables.truth(self._of_tables(trial))
        return self._rotated(oracle.rope, trial, tables, progress=False)

    def gradient_terms(self, trial: Trial) -> Arrays:
        upstream = {name: trial.inputs[f"{UPSTREAM}{name}_out"] for name in "qk"}
        tables = self._tables.truth(self._of_tables(trial))
        back = self._rotated(
            oracle.rope_backward, replace(trial, inputs=upstream), tables, progress=False
        )
        return {name: back[f"{name}_out"][None] for name in "qk"}

    def twin(self, trial: Trial, recipe: str) -> Arrays:
        dtype = trial.dtype if recipe == "step" else "float32"
        tables = self._tables.twin(replace(self._of_tables(trial), dtype=dtype), "hf-hopper")
        return self._rotated(rope, trial, tables, rounding=recipe)

    def baselines(self, trial: Trial, precision: str) -> list[Baseline]:
        return []

    def entry_bound(self, trial: Trial, output: str, precision: str) -> Array:
        name = output.removeprefix(GRADIENT)[0]
        x = trial.inputs[f"{UPSTREAM}{name}_out" if output.startswith(GRADIENT) else name]
        pairs = slips.pairs_of(trial.inputs, self._tables.declared)
        noise = MULTIPLE * angle_noise(pairs, "pair") + _ROUNDINGS * UNIT_ROUNDOFF[precision]
        size = np.abs(_as_complex(x, len(pairs.frequencies), self.declared)) * pairs.magnitude
        return _with_pairs(np.zeros(x.shape), (1 + 1j) * size * noise[:, None], self.declared)

    def model(self, trial: Trial, reading: Reading) -> Arrays:
        tables = self._tables.model(trial, {**reading, "layout": "pair"})
        if not tables or 2 * tables["cos"].shape[-1] > trial.inputs["q"].shape[-1]:
            return {}
        turn = (tables["cos"] + 1j * tables["sin"])[:, None]
        return {
            f"{name}_out": _with_pairs(x, _as_complex(x, turn.shape[-1], reading) * turn, reading)
            for name, x in trial.inputs.items()
            if name in ("q", "k")
        }

    def alternatives(self, outcome: Outcome) -> Iterator[Alternative]:
        for value, text in _PAIRINGS.items():
            yield Alternative("pairing", value, "convention", "pairing", text)
        yield from (x for x in self._tables.alternatives(outcome) if x.entry != "layout")

    def inspect(self, inquiry: Inquiry) -> Label | None:
        trial, output = inquiry.outcome.trial, inquiry.miss.output
        if output not in self.outputs or inquiry.miss.flaw not in ("", "bias"):
            return None
        if inquiry.fits(
            {n: x for n, x in self.model(trial, inquiry.reading).items() if n != output}
        ):
            for x in self.alternatives(inquiry.outcome):  # one of q and k may have a slip alone
                expected = self.model(trial, {**inquiry.reading, x.entry: x.value})
                if expected and inquiry.fits({output: expected[output]}):
                    return Label(x.kind, x.name, f"{x.text}, for {output[0]} alone")
        return self._from_tables(inquiry)

    def _from_tables(self, inquiry: Inquiry) -> Label | None:
        """A pair's cos + i sin is the factor that takes an input nearest to its result."""
        trial, output = inquiry.outcome.trial, inquiry.miss.output
        pairs = read_rope_config(trial.inputs["config"]).width // 2
        arrays = trial.inputs[output[0]], inquiry.outcome.results[output]
        before, after = (_as_complex(x, pairs, inquiry.reading) for x in arrays)
        turn = (after * before.conj()).sum(1) / (before * before.conj()).sum(1)
        measured = Outcome(self._of_tables(trial), {"cos": turn.real, "sin": turn.imag})
        reading = {**inquiry.reading, "layout": "pair"}
        label = self._tables.inspect(inquiry._replace(outcome=measured, reading=reading))
        return label and label._replace(text=f"{label.text}. An entry is a pair of lanes")
