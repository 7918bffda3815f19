"""The norm of q and k fused with RoPE, as the checker sees it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from lastbit._base.arrays import Array
from lastbit._base.foreign import Foreign, Function
from lastbit._base.profiles import parity_unwarned
from lastbit._ops.norm.call import norm_rope
from lastbit._ops.norm.spec import NORM_ROPE
from lastbit._ops.tables.hf_config import ConfigLike
from lastbit.checker._op import COutput, Need, named
from lastbit.checker._ops import simple
from lastbit.checker._ops.rope import readings as rope_readings
from lastbit.checker._ops.rope import suite as rope_suite
from lastbit.checker._ops.rope.op import Rope
from lastbit.checker._ops.simple import without_upstream
from lastbit.checker._readings import POSITIVE, Alternative, Fit, Reading
from lastbit.checker._reference import Baseline
from lastbit.checker._suite import common
from lastbit.checker._suite.factors import DRAW, Factor, Settings, size_of
from lastbit.checker._trial import GRADIENT, Arrays, Outcome, Trial

from .shared import EPSILON, FEATURES, WEIGHTS, Norm, normalised

# entry, value, kind, name, text
_SLIPS = (
    ("order", "rope first", "formula", "norm order", "RoPE is applied before the norm's weight"),
    *(("no norm", x, "formula", "no norm", f"{x} skips the norm and its weight") for x in "qk"),
    ("weights", "q", "indexing", "weights mixed up", "k gets q's weight"),
    ("weights", "k", "indexing", "weights mixed up", "q gets k's weight"),
    ("weights", "swapped", "indexing", "weights mixed up", "The two weights have changed places"),
)
_AS_ROPE = ("dtype", "size", "rows", "heads", "tokens", "key-heads", "tables", "layout")
"""The factors that are RoPE's own."""


class NormRope(Norm):
    spec = NORM_ROPE
    telltales = ({"cos", "q_weight"},)
    c_outputs = (COutput("q_out", "q"), COutput("k_out", "k"))
    outputs = Rope.outputs
    positional = ("q", "k", "q_weight", "k_weight", "cos", "sin")
    differentiable = positional[:4]
    read_only = positional[2:]
    max_size = 512
    letters = {
        **dict.fromkeys(("q", "q_out"), "bht-"),
        **dict.fromkeys(("k", "k_out"), "bgt-"),
        **dict.fromkeys(("q_weight", "k_weight"), "-"),
        **dict.fromkeys(("cos", "sin"), "bt-"),
    }
    standard = {**Rope.standard, "epsilon": EPSILON, "weight": "one_plus"}
    conventions = {
        "weight": tuple(reversed(WEIGHTS)),
        "epsilon": POSITIVE,
        **Rope.conventions,
    }
    forms = Rope.forms
    shown_with = Rope.shown_with
    features = {
        "model_layout": Need.REQUIRED,
        "partial_width": Need.OPTIONAL,
        **FEATURES,
    }
    recipes = {
        "wide": "Qwen3.5's, which rounds once before eager's RoPE",
        "step": "Qwen3's, which rounds the norm, and then its product with the weight",
    }
    eager_recipes = tuple(recipes)
    regimes = Rope.regimes
    suspects = {
        **Rope.suspects,
        "weights": ("q_weight", "k_weight"),
    }
    renamed = Rope.renamed

    @cached_property
    def _rope(self) -> Rope:
        own = tuple(item for item in self.contract.conventions if item[0] in Rope.conventions)
        return Rope(replace(self.contract, conventions=own))

    @property
    def _head_axis(self) -> int:
        return self.axes("q", {}).index("h")

    def validate(self) -> None:
        self._rope.validate()

    def axes(self, name: str, inputs: Arrays) -> str:
        by_head = name in ("q", "k", *self.outputs)
        return self._rope.axes(name, inputs) if by_head else super().axes(name, inputs)

    @classmethod
    def like(cls, config: ConfigLike) -> dict[str, object]:
        return Rope.like(config)

    def factors(self) -> Iterator[Factor]:
        yield from (factor for factor in rope_suite.factors(self) if factor.name in _AS_ROPE)
        yield from self.options()
        yield from common.backward()
        yield from simple.hard_values(["q", "k"])

    def fits(self, s: Settings) -> bool:
        shared = s["tables"] == "shared"
        return super().fits(s) and not (shared and (s["rows"] == 1 or s["layout"] == "far"))

    def cost(self, s: Settings) -> float:
        return simple.vectors(s) * size_of(s)[0] / 64

    def draw(self, s: Settings) -> Arrays:
        usual = {factor.name: factor.usual for factor in rope_suite.factors(self)}
        case = rope_suite.build(
            self, usual | {n: x for n, x in s.items() if n in (*_AS_ROPE, DRAW)}
        )
        weights = {name: self.weight(s, name, size_of(s)[0]) for name in ("q_weight", "k_weight")}
        return case | weights | self.eps_keyword(s)

    def _through(self, fused: Function, inputs: Arrays, **options: Foreign) -> tuple[Array, Array]:
        options["one_plus_weight"] = self.declared["weight"] == "one_plus"
        inputs = without_upstream(inputs) | {"eps": self.eps_of(inputs)}
        q, k = fused(**inputs, unsqueeze_dim=self._head_axis, **options)
        return q, k

    def _normalised(self, fused: Function, trial: Trial, **options: Foreign) -> Trial:
        """RoPE's case, in which q and k have been through the norm and turned by an angle of 0."""
        sin = np.zeros_like(trial.inputs["sin"], shape=(*trial.inputs["sin"].shape[:2], 2))
        q, k = self._through(
            fused, trial.inputs | {"cos": np.ones_like(sin), "sin": sin}, **options
        )
        return replace(trial, inputs=without_upstream(trial.inputs) | {"q": q, "k": k})

    def forward(self, trial: Trial) -> Arrays:
        return self._rope.truth(self._normalised(self.spec.oracle, trial, progress=False))

    def gradient_terms(self, trial: Trial) -> Arrays:
        turned_back = self._rope.truth(trial)
        found: Arrays = {}
        for name in "qk":
            upstream = turned_back[GRADIENT + name]
            found |= self.norm_terms(trial.inputs, name, f"{name}_weight", upstream)
        return found

    def _is_lastbits(self, trial: Trial, recipe: str) -> bool:
        """Whether `lastbit.norm_rope` has this form. With wider weights, eager's `step` gives a
        wider result."""
        weights = {trial.inputs[name].dtype.name for name in ("q_weight", "k_weight")}
        as_hf = dict(self._rope.contract.conventions).keys() <= {"layout"}
        return as_hf and (recipe == "wide" or weights == {trial.dtype})

    def promises(self, trial: Trial, recipe: str) -> bool:
        return self._is_lastbits(trial, recipe) and super().promises(trial, recipe)

    def twin(self, trial: Trial, recipe: str) -> Arrays:
        with parity_unwarned():
            if self._is_lastbits(trial, recipe):
                return named(self._through(norm_rope, trial.inputs, rounding=recipe), self.outputs)
            return self._rope.twin(self._normalised(norm_rope, trial), "step")

    def sound(self, trial: Trial) -> list[Baseline]:
        return [partial(self.twin, trial, recipe) for recipe in ("step", "wide")]

    def model(self, trial: Trial, reading: Reading) -> Arrays:
        inputs = trial.inputs
        width = rope_readings.width_of(inputs, reading)
        if width > inputs["q"].shape[-1]:
            return {}
        owners = {"q": "qq", "k": "kk", "swapped": "kq"}.get(str(reading.get("weights")), "qk")

        def rotated(pair: Iterable[Array]) -> list[Array]:
            arrays = inputs | dict(zip("qk", pair, strict=True))
            return list(rope_readings.model(arrays, reading, self._head_axis).values())

        def normed(pair: Iterable[Array]) -> list[Array]:
            weights = (inputs[f"{owner}_weight"] for owner in owners)
            return [
                x
                if name == reading.get("no norm")
                else normalised(x, w, self._head_axis, inputs, reading)
                for name, x, w in zip("qk", pair, weights, strict=True)
            ]

        pair = inputs["q"], inputs["k"]
        results = normed(rotated(pair)) if "order" in reading else rotated(normed(pair))
        return named(results, self.outputs)

    def alternatives(self, outcome: Outcome) -> Iterator[Alternative | Fit]:
        yield from (Alternative(*slip) for slip in _SLIPS)
        yield from super().alternatives(outcome)
        yield from self._rope.alternatives(outcome)
