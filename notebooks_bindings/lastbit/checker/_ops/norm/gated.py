"""The gated RMS norm, as the checker sees it."""

from collections.abc import Iterator

from lastbit._base.foreign import Foreign, Function, Keywords
from lastbit._base.profiles import parity_unwarned
from lastbit._ops.norm.call import gated_rms_norm
from lastbit._ops.norm.spec import GATED_NORM
from lastbit._ops.tables.hf_config import ConfigLike
from lastbit.checker._op import COutput
from lastbit.checker._ops import activations, simple
from lastbit.checker._ops.activations import activated, slope
from lastbit.checker._ops.gdn.op import GatedDeltaRule
from lastbit.checker._ops.simple import widened, without_upstream
from lastbit.checker._readings import POSITIVE, Alternative, Fit, Reading
from lastbit.checker._suite import common
from lastbit.checker._suite.factors import Factor, Settings
from lastbit.checker._trial import UPSTREAM, Arrays, Outcome, Trial

from .shared import EPSILON, FEATURES, Norm, normalised

_ACTIVATIONS = ("silu", "sigmoid")
# entry, value, kind, name, text
_SLIPS = (
    ("order", "gate first", "formula", "gate order", "The gate is applied before the norm"),
    ("inputs", "swapped", "formula", "x and gate swapped", "x and the gate have changed places"),
)


class GatedRmsNorm(Norm):
    spec = GATED_NORM
    telltales = ({"gate", "weight"},)
    c_outputs = (COutput("out", "x"),)
    outputs = ("out",)
    positional = ("x", "gate", "weight")
    differentiable = positional
    read_only = ("weight",)
    max_size = 8192
    letters = dict.fromkeys(("x", "gate", "out"), "bth-") | {"weight": "-"}
    standard = {"activation": "silu", "epsilon": EPSILON, "weight": "plain"}
    conventions = {
        "activation": _ACTIVATIONS,
        "epsilon": POSITIVE,
    }
    features = FEATURES
    recipes = {
        "step": "Qwen3.5's, which rounds the norm, and then its product with the weight",
        "wide": "FP32 throughout, then one cast",
    }
    eager_recipes = ("step",)
    suspects = {name: (name,) for name in (*positional, *outputs)}

    @classmethod
    def like(cls, config: ConfigLike) -> dict[str, object]:
        rule: Keywords = GatedDeltaRule.like(config)
        return {"sizes": [size for _, size in rule["sizes"]], "heads": rule["heads"]}

    def factors(self) -> Iterator[Factor]:
        yield common.dtypes(self.contract.dtypes)
        yield simple.sizes(self, "at a head size of {}", (128, 64, 256), (96, 2, 17, 192, 1000))
        yield common.rows(self.tries("batches"))
        yield common.heads(self.contract.heads)
        yield simple.tokens()
        yield from self.options()
        yield common.layouts()
        yield from common.backward()
        yield from simple.hard_values(["x", "gate"])

    def cost(self, s: Settings) -> float:
        return simple.vectors(s) * int(s["size"]) / 128

    def draw(self, s: Settings) -> Arrays:
        shape = tuple(int(s[name]) for name in ("rows", "tokens", "heads", "size"))
        case = {name: self.random(s, name, shape, dtype=s["dtype"]) for name in ("x", "gate")}
        return case | {"weight": self.weight(s, "weight", shape[3])} | self.eps_keyword(s)

    def adopt(self, inputs: Arrays) -> tuple[Arrays, str]:
        """HF passes [tokens x heads, D]."""
        arrays = {n: inputs[n] for n in ("x", "gate") if 0 < getattr(inputs[n], "ndim", 0) < 4}
        flat = {name: x.reshape(1, -1, 1, x.shape[-1]) for name, x in arrays.items()}
        return super().adopt(inputs | flat)

    def _through(self, norm: Function, trial: Trial, **options: Foreign) -> Arrays:
        inputs = without_upstream(trial.inputs) | {"eps": self.eps_of(trial.inputs)}
        return {"out": norm(**inputs, activation=self.declared["activation"], **options)}

    def forward(self, trial: Trial) -> Arrays:
        return self._through(self.spec.oracle, trial, progress=False)

    def gradient_terms(self, trial: Trial) -> Arrays:
        inputs, activation = trial.inputs, self.declared["activation"]
        gate, upstream = widened(inputs["gate"]), widened(inputs[UPSTREAM + "out"])
        norm = normalised(inputs["x"], inputs["weight"], 2, inputs, self.declared)
        found = self.norm_terms(inputs, "x", "weight", upstream * activated(activation, gate))
        return found | {"gate": upstream * norm * slope(activation, gate)}

    def twin(self, trial: Trial, recipe: str) -> Arrays:
        with parity_unwarned():
            return self._through(gated_rms_norm, trial, rounding=recipe)

    def model(self, trial: Trial, reading: Reading) -> Arrays:
        x, gate = trial.inputs["x"], trial.inputs["gate"]
        if "inputs" in reading:
            x, gate = gate, x
        factor = activated(reading["activation"], widened(gate))
        if "order" in reading:
            x, factor = widened(x) * factor, 1
        return {"out": normalised(x, trial.inputs["weight"], 2, trial.inputs, reading) * factor}

    def alternatives(self, outcome: Outcome) -> Iterator[Alternative | Fit]:
        yield from activations.alternatives("The gate goes", _ACTIVATIONS)
        yield from (Alternative(*slip) for slip in _SLIPS)
        yield from super().alternatives(outcome)
