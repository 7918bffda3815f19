"""The gates of the gated delta rule, as the checker sees them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from lastbit._base.profiles import parity_unwarned
from lastbit._ops.gates.call import gdn_gates
from lastbit._ops.gates.spec import GATES
from lastbit._ops.tables.hf_config import ConfigLike
from lastbit.checker._contract import PRECISIONS
from lastbit.checker._op import SHARED_FEATURES, COutput, Need, named
from lastbit.checker._ops import simple
from lastbit.checker._ops.gdn import raw_gates
from lastbit.checker._ops.gdn.op import GatedDeltaRule
from lastbit.checker._ops.simple import SimpleOp, widened
from lastbit.checker._readings import (
    POSITIVE,
    Alternative,
    Fit,
    Open,
    Reading,
    factor_fit,
    number_in,
)
from lastbit.checker._reference import UNIT_ROUNDOFF, Baseline
from lastbit.checker._suite import common
from lastbit.checker._suite.factors import Blame, Choice, Factor, Level, Settings
from lastbit.checker._trial import Arrays, Outcome, Trial

_SPREADS = {"usual": 1.0, "wide": 12.0}


class GdnGates(SimpleOp):
    spec = GATES
    telltales = ({"dt_bias"},)
    c_outputs = (COutput("g", "a", "float32"), COutput("beta", "b"))
    outputs = ("g", "beta")
    positional = ("a", "b", "A_log", "dt_bias")
    read_only = ("A_log", "dt_bias")
    letters: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("a", "b", *outputs), "bth"),
        **dict.fromkeys(read_only, "h"),
    }
    limits = ("heads",)
    standard: ClassVar[Reading] = {"beta_factor": 1}
    conventions: ClassVar[Mapping[str, Open]] = {"beta_factor": POSITIVE}
    features: ClassVar[Mapping[str, Need]] = {
        "float32_parameters": Need.OPTIONAL,
        **{feature: need for feature, need in SHARED_FEATURES.items() if feature != "odd_sizes"},
    }
    recipes: ClassVar[Mapping[str, str]] = {"hf-hopper": "those of lastbit.gdn_gates"}
    eager_recipes = ("hf-hopper",)
    suspects: ClassVar[Mapping[str, tuple[str, ...]]] = {
        name: (name,) for name in (*positional, *outputs)
    }

    @classmethod
    def like(cls, config: ConfigLike) -> dict[str, object]:
        return {"heads": GatedDeltaRule.like(config)["heads"]}

    def factors(self) -> Iterator[Factor]:
        yield common.dtypes(self.contract.dtypes)
        yield common.rows(self.tries("batches"))
        yield common.heads(self.contract.heads)
        yield simple.tokens()
        text, blame = "with A_log and dt_bias in FP32", Blame("interface", "float32 parameters")
        wide = Level("float32", text, blame, ("float32_parameters",))
        yield Choice("parameters", (Level("same"), wide))
        yield common.layouts()
        text, blame = "on both sides of softplus's threshold", common.VALUE_RANGE
        yield Choice("spread", (Level("usual"), Level("wide", text, blame)), hard=True)
        yield from simple.hard_values(["a", "b"])

    def allows(self, settings: Settings) -> bool:
        return (
            super().allows(settings)
            and not settings["parameters"] == "float32" == settings["dtype"]
        )

    def cost(self, s: Settings) -> float:
        return int(s["rows"]) * int(s["heads"]) * int(s["tokens"]) / 32

    def draw(self, s: Settings) -> Arrays:
        shape = tuple(int(s[name]) for name in ("rows", "tokens", "heads"))
        random = partial(self.random, s, dtype=s["dtype"])
        case = {name: random(name, shape, scale=_SPREADS[str(s["spread"])]) for name in "ab"}
        dtype = "float32" if s["parameters"] == "float32" else s["dtype"]
        return case | {name: random(name, shape[2:], dtype=dtype) for name in self.read_only}

    def _through(self, gates: Any, trial: Trial, **options: Any) -> Arrays:
        scale = number_in(self.declared, "beta_factor")
        return named(gates(**trial.inputs, beta_scale=scale, **options), self.outputs)

    def truth(self, trial: Trial) -> Arrays:
        return self._through(self.spec.oracle, trial, progress=False)

    def twin(self, trial: Trial, recipe: str) -> Arrays:
        with parity_unwarned():
            return self._through(gdn_gates, trial)

    def sound(self, trial: Trial) -> Iterator[Baseline]:
        def through_one() -> Arrays:
            """log(1 + exp(x)) and (1 + tanh(x / 2)) / 2 each err by a rounding of a sum near 1."""
            g, beta = self.reference(trial).truth.values()
            unit = UNIT_ROUNDOFF["float32"] / 2
            return {"g": g - unit * np.exp(widened(trial.inputs["A_log"])), "beta": beta + unit}

        yield from (*super().sound(trial), through_one)

    def classes(self, dtype: str) -> tuple[str, ...]:
        return PRECISIONS

    def class_of(self, trial: Trial, output: str, precision: str) -> str:
        """The rule sums g over many tokens, so every model keeps it in FP32."""
        if output == "g":
            return precision if self.contract.precision else "float32"
        return max(precision, trial.dtype, key=PRECISIONS.index)

    def baselines(self, trial: Trial, precision: str) -> Sequence[Baseline]:
        return (
            super().baselines(trial, trial.dtype) if precision in ("float32", trial.dtype) else ()
        )

    def result_dtype(self, trial: Trial, output: str) -> str:
        return "float32" if output == "g" else trial.dtype

    def model(self, trial: Trial, reading: Reading) -> Arrays:
        gates = raw_gates.gates(trial.inputs, reading)
        return gates | {"beta": gates["beta"] * number_in(reading, "beta_factor")}

    def alternatives(self, outcome: Outcome) -> Iterator[Alternative | Fit]:
        yield from raw_gates.alternatives()
        yield factor_fit("beta_factor", "beta factor", "beta is")
