"""What the ops have in common that are one call on arrays with fixed axes."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from lastbit._base.arrays import FLOAT_DTYPES, Array, dtype_name
from lastbit._base.foreign import Foreign, Function
from lastbit.checker._contract import PRECISIONS
from lastbit.checker._op import SHARED_FEATURES, Need, Op, named, with_nan
from lastbit.checker._ops import terms
from lastbit.checker._reference import UNIT_ROUNDOFF, Baseline
from lastbit.checker._suite import common
from lastbit.checker._suite.factors import (
    DRAW,
    Blame,
    Choice,
    Factor,
    Level,
    Settings,
    Size,
    size_of,
)
from lastbit.checker._trial import GRADIENT, UPSTREAM, Arrays, Outcome, Trial, difference

FEATURES = {"gradients": Need.OPTIONAL, **SHARED_FEATURES}
BACKWARD_EXTRAS: tuple[Settings, ...] = (
    {"backward": "yes", "dtype": "float32"},
    {"backward": "yes", "rows": 5},
    *({"backward": "yes", "tokens": n} for n in (1, 257)),
)
# The last has more vectors than a CUDA grid has blocks on its second or third axis.
EXTRAS = (*BACKWARD_EXTRAS, {"rows": 9, "tokens": 8192})

_LENGTHS = (1, 2, 3, 4, 15, 16, 17, 63, 64, 65, 128, 129, 256, 257, 1024, 2049, 4097, 8192)
# Squares of the huge values overflow FP16, and those of the tiny ones are near a norm's epsilon.
_SCALES = {"huge": 2.0**8, "tiny": 2.0**-10}
_BEYOND_FLOAT16 = {"vast": 2.0**20, "minute": 2.0**-30}
BACKWARD_COST = 5
_JITTERS = 2
_FEW_LANES = 8


def is_float(x: object) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.name in FLOAT_DTYPES


def without_upstream(inputs: Arrays) -> Arrays:
    return {name: x for name, x in inputs.items() if not name.startswith(UPSTREAM)}


def vectors(s: Settings) -> int:
    """Those of a case, for its cost. A backward pass counts them several times."""
    count = int(s["rows"]) * int(s["heads"]) * int(s["tokens"])
    return count * (BACKWARD_COST if s["backward"] == "yes" else 1)


def tokens(usual: int = 41) -> Size:
    remainder = Blame("indexing", "partial block")
    return Size(
        "tokens", "{} tokens", usual, _LENGTHS, (1, 65, 8192), common.LONG_SEQUENCE, 20, remainder
    )


def sizes(op: Op, text: str, usual: Sequence[int], odd: Sequence[int]) -> Choice:
    """The contract's sizes, or else these. `text` has a place for the number."""

    def level(n: int, *features: str, crossed: bool = True) -> Level:
        return Level(str(n), text.format(n), Blame("indexing", "size"), features, crossed)

    levels = [level(n) for n in [n for n, _ in op.contract.sizes] or usual]
    if not op.contract.sizes:
        levels += [level(n, "odd_sizes", crossed=n == odd[0]) for n in odd]
    return Choice("size", tuple(levels))


def hard_values(names: Sequence[str], *features: str, together: bool = False) -> Iterator[Factor]:
    """The factors that `SimpleOp.build` applies to these inputs, one at a time. With `together` it
    also scales all of them at once, since a sum of two is small only if both are."""
    levels = [Level("usual")]
    for how, word in (("huge", "large"), ("tiny", "small")) if together else ():
        levels.append(Level(how, f"when all inputs are very {word}", common.VALUE_RANGE, features))
    for name in names:
        large, small = (f"when {name} is too {word} for FP16" for word in ("large", "small"))
        zeros = Blame("formula", "zero inputs")
        levels += [
            Level(f"huge-{name}", f"when {name} is very large", common.VALUE_RANGE, features),
            Level(f"tiny-{name}", f"when {name} is very small", common.VALUE_RANGE, features),
            Level(f"vast-{name}", large, common.VALUE_RANGE, features, False),
            Level(f"minute-{name}", small, common.VALUE_RANGE, features, False),
            Level(f"zero-{name}", f"when parts of {name} are exactly 0", zeros, features, False),
        ]
    yield Choice("values", tuple(levels), hard=True)
    yield common.nans(names)


class SimpleOp(Op):
    letters: ClassVar[Mapping[str, str]]
    """The axes of each array, input or output."""
    positional: ClassVar[tuple[str, ...]]
    """The inputs that are passed by position. The others are keywords."""

    @abstractmethod
    def draw(self, settings: Settings) -> Arrays:
        """A case's inputs, with ordinary values."""

    def allows(self, settings: Settings) -> bool:
        beyond = str(settings.get("values")).partition("-")[0] in _BEYOND_FLOAT16
        backward = settings.get("backward") == "yes"
        conflicts = (
            beyond and (backward or settings["dtype"] == "float16"),
            backward and settings.get("nan", "none") != "none",
            backward and self.space.hard(settings) and not self.claims_gradients(),
        )
        return self.fits(settings) and not any(conflicts)

    def fits(self, settings: Settings) -> bool:
        """Whether the settings of the op's own factors go together."""
        return super().allows(settings)

    def claims_gradients(self) -> bool:
        """Autograd through many a sound forward pass gives NaN on hard values, so only a kernel
        that claims gradients is held to them there."""
        return self.requires("gradients")

    def build(self, settings: Settings) -> Arrays:
        case = self.draw(settings)
        how, _, one = str(settings.get("values")).partition("-")
        scale = (_SCALES | _BEYOND_FLOAT16).get(how, 1)
        for name in [one] if one else list(case) if how in _SCALES else []:
            if not is_float(case.get(name)):
                continue
            x = case[name] = (case[name] * scale).astype(case[name].dtype, order="C")
            if how == "zero":  # single elements, and whole vectors
                x.reshape(-1)[::5] = 0
                np.atleast_2d(x).reshape(-1, np.atleast_1d(x).shape[-1])[1::3] = 0
        if case.get(name := str(settings.get("nan"))) is not None:
            case[name] = with_nan(case[name], (0,) * case[name].ndim)
        if settings.get("backward") == "yes":
            size = 2.0**-17 if settings["upstream"] == "tiny" else 1.0
            for name, x in self.outputs_like(case).items():
                drawn = self.random(settings, UPSTREAM + name, x.shape, dtype=x.dtype, scale=size)
                case[UPSTREAM + name] = np.ones_like(x) if settings["upstream"] == "sum" else drawn
        return case

    def trial(
        self, name: str, family: str, dtype: str, inputs: Arrays, *features: str, **how: Foreign
    ) -> Trial:
        """With a few lanes, a few large elements or rounded weights can pass for a bias, which only
        ordinary cases are tested for."""
        settings = self.space.full(how.get("settings") or {})
        if family == "ordinary" and "size" in settings and size_of(settings)[0] < _FEW_LANES:
            family = "hard" if settings["size"] != self.space.usual["size"] else family
        return super().trial(name, family, dtype, inputs, *features, **how)

    def outputs_like(self, inputs: Arrays) -> Arrays:
        """Arrays with the shapes and dtypes of the outputs."""
        return {x.field: np.empty_like(inputs[x.like], x.dtype) for x in self.c_outputs}

    def axes(self, name: str, inputs: Arrays) -> str:
        return self.letters.get(name, "-" * np.ndim(inputs.get(name, ())))

    def adopt(self, inputs: Arrays) -> tuple[Arrays, str]:
        case = {name: inputs[name] for name in self.positional}
        case |= {name: x for name, x in inputs.items() if x is not None}
        for name, x in case.items():
            if name not in self.letters and name not in self.keywords.values():
                raise ValueError(f"got the input {name!r}, wanted only those of {self.name}")
            self.check_axes(name, x)
        return case, dtype_name(case[self.positional[0]].dtype)

    def check_axes(self, name: str, x: object) -> None:
        if name in self.letters and getattr(x, "ndim", None) != (
            wanted := len(self.axes(name, {}))
        ):
            got = f"shape {list(x.shape)}" if hasattr(x, "shape") else type(x).__name__
            raise ValueError(f"{name}: got {got}, wanted {wanted} axes")

    def layout_of(self, trial: Trial, name: str) -> str:
        """Kernels take a layer's parameters to be dense, as they are."""
        per_token = [key for key, axes in self.letters.items() if {"b", "t"} & set(axes)]
        is_parameter = per_token and name.removeprefix(UPSTREAM) not in per_token
        return "dense" if is_parameter else super().layout_of(trial, name)

    def returned(self, fn: Function, arguments: Arrays) -> Foreign:
        keywords = {name: x for name, x in arguments.items() if name not in self.positional}
        return fn(*(arguments[name] for name in self.positional), **keywords)

    def invoke(self, fn: Function, arguments: Arrays, trial: Trial) -> Arrays:
        return self.with_names(self.returned(fn, arguments))

    def with_names(self, returned: Foreign) -> Arrays:
        alone = len(self.outputs) == 1 and not isinstance(returned, tuple | list)
        return named([returned] if alone else returned, self.outputs)

    def declines(self, feature: str, outcome: Outcome, call: Callable[[Trial], Outcome]) -> str:
        if feature == "gradients":
            upstream = outcome.trial.inputs[UPSTREAM + self.outputs[0]]
            untouched, truth = (
                {GRADIENT + self.differentiable[0]: upstream},
                self.truth(outcome.trial),
            )
            is_true = all(np.array_equal(truth[name], x) for name, x in untouched.items())
            if not (is_true or difference(untouched, outcome.results)):
                return "it writes its results unseen by autograd, whose gradient is then wrong"
        return ""

    @abstractmethod
    def forward(self, trial: Trial) -> Arrays:
        """The oracle's outputs, for a case without upstream gradients."""

    def gradient_terms(self, trial: Trial) -> Arrays:
        """For each input that has a gradient, its `terms` in FP64."""
        return {}

    def truth(self, trial: Trial) -> Arrays:
        results = self.forward(replace(trial, inputs=without_upstream(trial.inputs)))
        found = self.gradient_terms(trial) if trial.backward else {}
        return results | {GRADIENT + name: x.sum(0) for name, x in found.items()}

    def result_dtype(self, trial: Trial, output: str) -> str:
        if output.startswith(GRADIENT):
            return dtype_name(trial.inputs[output.removeprefix(GRADIENT)].dtype)
        return trial.dtype

    def classes(self, dtype: str) -> tuple[str, ...]:
        return PRECISIONS[PRECISIONS.index(dtype) :]

    def baselines(self, trial: Trial, precision: str) -> Sequence[Baseline]:
        """A looser class than the dtype's has only the floor that its unit roundoff sets."""
        if precision != trial.dtype:
            return ()
        rounded = [partial(self._rounded_gradients, trial)] * trial.backward
        jittered = (partial(self._jittered, trial, i) for i in range(_JITTERS))
        return [*rounded, *self.sound(trial), *jittered]

    def sound(self, trial: Trial) -> Iterable[Baseline]:
        """Sound algorithms in the inputs' own dtype."""
        return [partial(self.twin, trial, self.eager_recipes[0])]

    def _rounded_gradients(self, trial: Trial) -> Arrays:
        found = self.gradient_terms(trial)
        return {GRADIENT + name: terms.rounded_sum(x, trial.dtype) for name, x in found.items()}

    def _jittered(self, trial: Trial, draw: int) -> Arrays:
        """The truth for inputs that are each off by one of FP32's roundings. Any stable algorithm
        may err as much, where the twin's own roundings happen to cancel."""
        inputs = dict(trial.inputs)
        for name, x in trial.inputs.items():
            if is_float(x) and not name.startswith(UPSTREAM):
                signs = np.sign(self.random({DRAW: draw}, name, x.shape, dtype="float64"))
                inputs[name] = np.asarray(widened(x) * (1 + UNIT_ROUNDOFF["float32"] * signs))
        return self.truth(replace(trial, inputs=inputs))


def widened(x: Array) -> Array:
    return x.astype(np.float64)
