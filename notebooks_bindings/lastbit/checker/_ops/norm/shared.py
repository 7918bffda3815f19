"""What the two norms share: their epsilon, their weights, and the ways to get either wrong."""

from collections.abc import Iterator
from functools import partial
from inspect import Parameter, signature

import numpy as np

from lastbit import _core
from lastbit._base.arrays import Array, numpy_dtype
from lastbit._base.foreign import Foreign, Function
from lastbit._base.profiles import DEFAULT_PROFILE
from lastbit._ops.norm.operators import GatedNormInputs, GatedNormOptions
from lastbit.checker._kernel import parameters_of
from lastbit.checker._op import Need
from lastbit.checker._ops import simple
from lastbit.checker._ops.simple import SimpleOp, widened
from lastbit.checker._ops.terms import stacked
from lastbit.checker._readings import Alternative, Fit, Reading, number_in
from lastbit.checker._suite.factors import Blame, Choice, Factor, Level, Settings
from lastbit.checker._trial import Arrays, Outcome, Trial

EPSILON = 1e-6
WEIGHTS = {"plain": "The weight is w", "one_plus": "The weight is 1 + w"}
FEATURES = {"eps": Need.OPTIONAL, "float32_weights": Need.OPTIONAL, **simple.FEATURES}

# entry, value, kind, name, text
_SLIPS = (
    ("norm", "l2", "formula", "sum for mean", "The squares are summed, and not averaged"),
    ("norm", "centred", "formula", "mean subtracted", "The mean is subtracted, as in LayerNorm"),
    ("norm", "unbiased", "formula", "mean of squares", "The squares are divided by D - 1"),
    ("norm", "token", "formula", "norm's axis", "One norm is taken over all of a token's heads"),
    ("norm", "weighted", "formula", "weight order", "The weight is applied before the norm"),
    ("norm", "narrow", "exponent range", "narrow squares", "The squares are in the inputs' dtype"),
    ("norm", "none", "formula", "no norm", "There is no norm"),
    ("eps", "ignored", "flag", "eps ignored", "The keyword eps has no effect"),
    ("epsilon form", ("none", 0.0), "formula", "epsilon", "There is no epsilon"),
)
_EPSILON_FORMS = {
    "sum": "is added to the root",
    "floor": "is a floor on the root",
    "square-floor": "is a floor on the mean of squares",
}


class Norm(SimpleOp):
    keywords = {"eps": "eps"}
    limits = ("sizes", "heads")
    own_factors = ("x", "inputs", "q", "k")  # to a norm, a factor on these is another epsilon
    headroom = 2
    extras = (
        *({"dtype": "float16", "values": f"huge-{name}"} for name in ("x", "gate", "q", "k")),
        *simple.EXTRAS,
        *({"backward": "yes", "values": f"tiny-{name}"} for name in "xq"),
        {"backward": "yes", "values": "huge-gate"},
        {"backward": "yes", "eps": "0.25"},
        {"backward": "yes", "size": "64x16"},
    )

    def options(self) -> Iterator[Factor]:
        blame = Blame("flag", "eps keyword")
        yield Choice("eps", (Level("usual"), Level("0.25", "with eps=0.25", blame, ("eps",))))
        blame = Blame("interface", "float32 weights")
        wide = Level("float32", "with FP32 weights", blame, ("float32_weights",))
        yield Choice("weights", (Level("same"), wide))

    def fits(self, s: Settings) -> bool:
        return super().fits(s) and not s["weights"] == "float32" == s["dtype"]

    def weight(self, s: Settings, name: str, size: int) -> Array:
        """Its factors lie around 1 and differ much, so that a misplaced one shows."""
        centre = float(self.declared["weight"] == "plain")
        weight = centre + self.random(s, name, (size,), scale=0.4)
        return weight.astype(numpy_dtype("float32" if s["weights"] == "float32" else s["dtype"]))

    def eps_keyword(self, s: Settings) -> Arrays:
        return {} if s["eps"] == "usual" else {"eps": float(s["eps"])}

    def eps_of(self, inputs: Arrays) -> float:
        return float(inputs.get("eps", number_in(self.declared, "epsilon")))

    def returned(self, fn: Function, arguments: Arrays) -> Foreign:
        """A kernel's own default for eps is checked too, so it gets one only if it has none."""
        if (
            "eps" in parameters_of(fn)
            and signature(fn).parameters["eps"].default is Parameter.empty
        ):
            arguments = arguments | {"eps": self.eps_of(arguments)}
        return super().returned(fn, arguments)

    def reach(self, trial: Trial) -> dict[str, int]:
        return super().reach(trial) | {"lanes": trial.inputs[self.positional[0]].shape[-1]}

    def promises(self, trial: Trial, recipe: str) -> bool:
        """Both norms have one envelope, which goes by the size and the stride of the last axis."""
        x = trial.inputs[self.positional[0]]
        row = np.ones(x.shape[-1], x.dtype)
        options = GatedNormOptions(EPSILON, "silu", "wide", DEFAULT_PROFILE)
        _, gap = _core.gated_rms_norm(GatedNormInputs(row, row, row), options)
        return not gap and trial.layout not in ("spaced", "columns")

    def norm_terms(self, inputs: Arrays, name: str, weight: str, upstream: Array) -> Arrays:
        """The gradient terms of the input `name` and of its `weight`, from the gradient of the
        weighted norm."""
        x, factor = widened(inputs[name]), widened(inputs[weight])
        inverse = 1 / np.sqrt(np.mean(x * x, -1, keepdims=True) + self.eps_of(inputs))
        unit = x * inverse
        direct = upstream * (factor + (self.declared["weight"] == "one_plus")) * inverse
        along = unit * np.mean(direct * unit, -1, keepdims=True)
        return {name: stacked(x, direct, -along), weight: stacked(factor, upstream * unit)}

    def alternatives(self, outcome: Outcome) -> Iterator[Alternative | Fit]:
        def epsilon(number: float) -> Alternative:
            text = f"Its epsilon is {number:.4g}"
            return Alternative("epsilon", number, "formula", "epsilon", text)

        def in_form(form: str, number: float) -> Alternative:
            text = f"Its epsilon, {number:.4g}, {_EPSILON_FORMS[form]}"
            return Alternative("epsilon form", (form, number), "formula", "epsilon", text)

        yield from (
            Alternative("weight", x, "convention", "weight form", WEIGHTS[x]) for x in WEIGHTS
        )
        yield from (Alternative(*slip) for slip in _SLIPS)
        yield from (in_form(form, number_in(self.declared, "epsilon")) for form in _EPSILON_FORMS)
        starts = (1e-8, 1e-7, 1e-6, 1e-5, 1e-3)
        yield Fit(epsilon, starts)
        yield from (Fit(partial(in_form, form), starts) for form in _EPSILON_FORMS)


def normalised(x: Array, weight: Array, head_axis: int, inputs: Arrays, reading: Reading) -> Array:
    """The norm times the weight, in FP64."""
    dtype, x, how = x.dtype, widened(x), reading.get("norm")
    weight = widened(weight) + (reading["weight"] == "one_plus")
    if how == "weighted":
        x, weight = x * weight, 1
    elif how == "centred":
        x = x - x.mean(-1, keepdims=True)
    size = x.shape[-1]
    squares = widened((x * x).astype(dtype)) if how == "narrow" else x * x
    squares = np.mean(squares, (head_axis, -1) if how == "token" else -1, keepdims=True)
    squares *= {"l2": size, "unbiased": size / max(size - 1, 1)}.get(str(how), 1)
    form, eps = "root", number_in(reading, "epsilon")
    if isinstance(found := reading.get("epsilon form"), tuple):
        form, eps = found
    if "eps" in inputs and "eps" not in reading and form != "none":
        eps = inputs["eps"]
    roots = {
        "sum": np.sqrt(squares) + eps,
        "floor": np.maximum(np.sqrt(squares), eps),
        "square-floor": np.sqrt(np.maximum(squares, eps)),
    }
    return weight * (x if how == "none" else x / roots.get(form, np.sqrt(squares + eps)))
