"""The gates of the gated delta rule, as the checker sees them."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from lastbit._base.foreign import Foreign, Function
from lastbit._base.profiles import parity_unwarned
from lastbit._ops.gates.call import gdn_gates
from lastbit._ops.gates.spec import GATES
from lastbit._ops.tables.hf_config import ConfigLike
from lastbit.checker._contract import PRECISIONS
from lastbit.checker._op import COutput, Need, named
from lastbit.checker._ops import simple
from lastbit.checker._ops.gdn import raw_gates
from lastbit.checker._ops.gdn.op import GatedDeltaRule
from lastbit.checker._ops.simple import SimpleOp, widened, without_upstream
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
from lastbit.checker._suite.factors import Choice, Factor, Level, Settings
from lastbit.checker._trial import Arrays, Outcome, Trial

# The standard deviations of a and b, of A_log and of dt_bias
_SPREADS = {"usual": (1.0, 1.0, 1.0), "wide": (12.0, 1.0, 1.0), "trained": (2.0, 2.0, 8.0)}
_SOFTPLUS = {"hf-hopper": "log1p", "kda": "log"}


class GdnGates(SimpleOp):
    spec = GATES
    telltales = ({"dt_bias"},)
    c_outputs = (COutput("g", "a", "float32"), COutput("beta", "b"))
    outputs = ("g", "beta")
    positional = ("a", "b", "A_log", "dt_bias")
    differentiable = positional
    read_only = ("A_log", "dt_bias")
    letters = {
        **dict.fromkeys(("a", "b", *outputs), "bth"),
        **dict.fromkeys(read_only, "h"),
    }
    nouns = {"-": "channel"}
    limits = ("sizes", "heads")
    standard = {"beta_factor": 1, "lower_bound": 0}
    conventions = {
        "beta_factor": POSITIVE,
        "lower_bound": Open(
            "a negative number, or 0 for none",
            lambda x: isinstance(x, int | float) and (x == 0 or POSITIVE.accepts(-x)),
        ),
    }
    features = {
        "float32_parameters": Need.OPTIONAL,
        "channel_gates": Need.OPT_IN,
        **{feature: need for feature, need in simple.FEATURES.items() if feature != "odd_sizes"},
    }
    recipes = {
        "hf-hopper": "those of HF's GDN models, with torch's softplus",
        "kda": "those of HF's KDA models, with log(1 + exp(x))",
    }
    eager_recipes = tuple(recipes)
    extras = (*simple.EXTRAS, *({"backward": "yes", "values": f"huge-{x}"} for x in "ab"))
    suspects = {name: (name,) for name in (*positional, *outputs)}

    def validate(self) -> None:
        if self.contract.sizes and not self.tries("channel_gates"):
            raise ValueError("sizes: got some, wanted None unless supports has 'channel_gates'")

    @classmethod
    def like(cls, config: ConfigLike) -> dict[str, object]:
        return {"heads": GatedDeltaRule.like(config)["heads"]}

    def factors(self) -> Iterator[Factor]:
        yield common.dtypes(self.contract.dtypes)
        if self.tries("channel_gates"):  # then every case has them
            yield simple.sizes(self, "with {} channels to a head", (32, 128), ())
        yield common.rows(self.tries("batches"))
        yield common.heads(self.contract.heads)
        yield simple.tokens()
        yield raw_gates.parameters()
        yield common.layouts()
        yield from common.backward()
        spreads = (
            Level("usual"),
            Level("wide", "on both sides of softplus's threshold", common.VALUE_RANGE),
            Level("trained", "when A_log and dt_bias are far from 0", common.VALUE_RANGE),
        )
        yield Choice("spread", spreads, hard=True)
        yield from simple.hard_values(["a", "b"])

    def fits(self, settings: Settings) -> bool:
        return (
            super().fits(settings) and not settings["parameters"] == "float32" == settings["dtype"]
        )

    def cost(self, s: Settings) -> float:
        return simple.vectors(s) * (1 + int(s.get("size", 1))) / 64

    def draw(self, s: Settings) -> Arrays:
        *_, heads = shape = tuple(int(s[name]) for name in ("rows", "tokens", "heads"))
        channels = [int(s["size"])] if "size" in s else []
        spread, of_log, of_bias = _SPREADS[str(s["spread"])]
        random = partial(self.random, s, dtype=s["dtype"])
        dtype = "float32" if s["parameters"] == "float32" else s["dtype"]
        return {
            "a": random("a", (*shape, *channels), scale=spread),
            "b": random("b", shape, scale=spread),
            "A_log": random("A_log", [heads], dtype=dtype, scale=of_log),
            "dt_bias": random("dt_bias", [heads * math.prod(channels)], dtype=dtype, scale=of_bias),
        }

    def axes(self, name: str, inputs: Arrays) -> str:
        by_channel = (
            {"a": "bth-", "g": "bth-", "dt_bias": "-"} if self.tries("channel_gates") else {}
        )
        return by_channel.get(name) or super().axes(name, inputs)

    def features_of(self, inputs: Arrays) -> Iterator[str]:
        yield from super().features_of(inputs)
        yield from ["channel_gates"] * self.tries("channel_gates")

    def shrinkable(self, trial: Trial) -> str:
        return "bt" if self.tries("channel_gates") else super().shrinkable(trial)

    def _through(self, gates: Function, trial: Trial, **options: Foreign) -> Arrays:
        options["beta_factor"] = number_in(self.declared, "beta_factor")
        options["lower_bound"] = number_in(self.declared, "lower_bound") or None
        return named(gates(**without_upstream(trial.inputs), **options), self.outputs)

    def forward(self, trial: Trial) -> Arrays:
        return self._through(self.spec.oracle, trial, progress=False)

    def gradient_terms(self, trial: Trial) -> Arrays:
        return raw_gates.gradient_terms(trial.inputs, self.declared)

    def twin(self, trial: Trial, recipe: str) -> Arrays:
        with parity_unwarned():
            return self._through(gdn_gates, trial, softplus=_SOFTPLUS[recipe])

    def sound(self, trial: Trial) -> Iterator[Baseline]:
        def through_one() -> Arrays:
            """log(1 + exp(x)) and (1 + tanh(x / 2)) / 2 each err by a rounding of a sum near 1."""
            g, beta = (self.reference(trial).truth[name] for name in self.outputs)
            rate = np.exp(widened(trial.inputs["A_log"])).reshape(-1, *[1] * (g.ndim - beta.ndim))
            unit, bound = UNIT_ROUNDOFF["float32"] / 2, number_in(self.declared, "lower_bound")
            return {"g": g - unit * (bound or rate), "beta": beta + unit}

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
        return "float32" if output == "g" else super().result_dtype(trial, output)

    def model(self, trial: Trial, reading: Reading) -> Arrays:
        gates = raw_gates.gates(trial.inputs, reading)
        return gates | {"beta": gates["beta"] * number_in(reading, "beta_factor")}

    def alternatives(self, outcome: Outcome) -> Iterator[Alternative | Fit]:
        def bounded(size: float) -> Alternative:
            text = f"g is {-size:.7g} sigmoid(exp(A_log) (a + dt_bias))"
            return Alternative("lower_bound", -size, "convention", "gate form", text)

        yield from raw_gates.alternatives()
        yield Fit(bounded, (1.0, 5.0))
        yield factor_fit("beta_factor", "beta factor", "beta is")
