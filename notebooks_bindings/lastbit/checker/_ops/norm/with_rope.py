"""The norm of q and k fused with RoPE, as the checker sees it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from lastbit._base.arrays import Array
from lastbit._base.profiles import parity_unwarned
from lastbit._ops.norm.call import norm_rope
from lastbit._ops.norm.spec import NORM_ROPE
from lastbit._ops.tables.hf_config import ConfigLike
from lastbit.checker._op import SHARED_FEATURES, COutput, Need, named
from lastbit.checker._ops import simple
from lastbit.checker._ops.rope import readings as rope_readings
from lastbit.checker._ops.rope import suite as rope_suite
from lastbit.checker._ops.rope.op import Rope
from lastbit.checker._readings import POSITIVE, Alternative, Fit, Open, Reading
from lastbit.checker._reference import Baseline
from lastbit.checker._suite.factors import DRAW, Factor, Settings, size_of
from lastbit.checker._trial import Arrays, Outcome, Trial

from .shared import EPSILON, FEATURES, WEIGHTS, Norm, normalised

# entry, value, kind, name, text
_SLIPS = (
    ("order", "rope first", "formula", "norm order", "RoPE is applied before the norm's weight"),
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
    read_only = positional[2:]
    letters: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("q", "q_out"), "bht-"),
        **dict.fromkeys(("k", "k_out"), "bgt-"),
        **dict.fromkeys(("q_weight", "k_weight"), "-"),
        **dict.fromkeys(("cos", "sin"), "bt-"),
    }
    standard: ClassVar[Reading] = {**Rope.standard, "epsilon": EPSILON, "weight": "one_plus"}
    conventions: ClassVar[Mapping[str, tuple[object, ...] | Open]] = {
        "weight": tuple(reversed(WEIGHTS)),
        "epsilon": POSITIVE,
    }
    features: ClassVar[Mapping[str, Need]] = {
        "model_layout": Need.REQUIRED,
        "partial_width": Need.OPTIONAL,
        **FEATURES,
        **SHARED_FEATURES,
    }
    recipes: ClassVar[Mapping[str, str]] = {
        "wide": "Qwen3.5's, which rounds once before eager's RoPE",
        "step": "Qwen3's, which rounds the norm, and then its product with the weight",
    }
    eager_recipes = tuple(recipes)
    regimes = Rope.regimes
    suspects: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **Rope.suspects,
        "weights": ("q_weight", "k_weight"),
    }
    renamed = Rope.renamed

    def validate(self) -> None:
        Rope(replace(self.contract, conventions=()))

    @classmethod
    def like(cls, config: ConfigLike) -> dict[str, object]:
        return Rope.like(config)

    def factors(self) -> Iterator[Factor]:
        yield from (factor for factor in rope_suite.factors(self) if factor.name in _AS_ROPE)
        yield from self.options()
        yield from simple.hard_values(["q", "k"])

    def allows(self, s: Settings) -> bool:
        shared = s["tables"] == "shared"
        return super().allows(s) and not (shared and (s["rows"] == 1 or s["layout"] == "far"))

    def cost(self, s: Settings) -> float:
        return int(s["rows"]) * int(s["heads"]) * int(s["tokens"]) * size_of(s)[0] / 64

    def draw(self, s: Settings) -> Arrays:
        usual = {factor.name: factor.usual for factor in rope_suite.factors(self)}
        case = rope_suite.build(
            self, usual | {n: x for n, x in s.items() if n in (*_AS_ROPE, DRAW)}
        )
        weights = {name: self.weight(s, name, size_of(s)[0]) for name in ("q_weight", "k_weight")}
        return case | weights | self.eps_keyword(s)

    def _through(self, fused: Any, trial: Trial, **options: Any) -> Arrays:
        inputs = trial.inputs | {"eps": self.eps_of(trial.inputs)}
        one_plus = self.declared["weight"] == "one_plus"
        return named(fused(**inputs, one_plus_weight=one_plus, **options), self.outputs)

    def truth(self, trial: Trial) -> Arrays:
        return self._through(self.spec.oracle, trial, progress=False)

    def promises(self, trial: Trial, recipe: str) -> bool:
        """With wider weights, eager's `step` gives a wider result, which lastbit does not."""
        weights = (trial.inputs[name].dtype.name for name in ("q_weight", "k_weight"))
        return recipe == "wide" or set(weights) == {trial.dtype}

    def twin(self, trial: Trial, recipe: str) -> Arrays:
        rounding = recipe if self.promises(trial, recipe) else "wide"
        with parity_unwarned():
            return self._through(norm_rope, trial, rounding=rounding)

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
            return list(rope_readings.model(arrays, reading, 1).values())

        def normed(pair: Iterable[Array]) -> list[Array]:
            weights = (inputs[f"{owner}_weight"] for owner in owners)
            return [
                normalised(x, w, 1, inputs, reading) for x, w in zip(pair, weights, strict=True)
            ]

        pair = inputs["q"], inputs["k"]
        results = normed(rotated(pair)) if "order" in reading else rotated(normed(pair))
        return named(results, self.outputs)

    def alternatives(self, outcome: Outcome) -> Iterator[Alternative | Fit]:
        yield from (Alternative(*slip) for slip in _SLIPS)
        yield from super().alternatives(outcome)
        yield from rope_readings.alternatives(True)
