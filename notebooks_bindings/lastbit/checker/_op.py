"""What the checker must know about an op."""

import enum
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from lastbit import cases
from lastbit._base.arrays import Array

from ._bounds import Reference
from ._contract import PRECISIONS, Contract
from ._trial import GRADIENT, UPSTREAM, Arrays, Fault, Outcome, Reading, Trial

if TYPE_CHECKING:
    from ._examination import Examination


class Need(enum.Enum):
    """How a feature counts unless the user declares it."""

    REQUIRED = enum.auto()
    OPTIONAL = enum.auto()  # the kernel may refuse all of its cases
    PIECEMEAL = enum.auto()  # the kernel may refuse any of its cases
    OPT_IN = enum.auto()  # it is not tried


SHARED_FEATURES = {
    "batches": Need.REQUIRED,
    "nan": Need.REQUIRED,
    "odd_sizes": Need.PIECEMEAL,
    "strides": Need.PIECEMEAL,
    "large_offsets": Need.OPT_IN,
}


class Alternative(NamedTuple):
    """Another value for one entry of a reading, and the fault that it would be."""

    entry: str
    value: Any
    kind: str
    name: str
    text: str


class Label(NamedTuple):
    """The fault to name when a set of cases, which `text` describes, fails alone."""

    kind: str
    name: str
    text: str


class Op(ABC):
    """An op under one contract. It keeps the suite and its references, for the next kernel."""

    name: ClassVar[str]
    outputs: ClassVar[tuple[str, ...]]
    differentiable: ClassVar[tuple[str, ...]] = ()
    read_only: ClassVar[tuple[str, ...]] = ()
    """The inputs that even an in-place kernel must leave alone."""
    default_dtypes: ClassVar[tuple[str, ...]] = ("bfloat16", "float16", "float32")
    limits: ClassVar[tuple[str, ...]] = ()
    """Which of the contract's sizes, heads, max_tokens and token_multiple apply."""
    standard: ClassVar[Reading]
    conventions: ClassVar[Mapping[str, tuple[Any, ...]]]
    """The entries of a reading that can be declared, and their values; () for any number."""
    shown_with: ClassVar[Mapping[str, str]] = {}
    """The feature without which a convention cannot be seen."""
    features: ClassVar[Mapping[str, Need]]
    keywords: ClassVar[Mapping[str, str]] = {}
    """The keyword of each feature that has one."""
    recipes: ClassVar[Mapping[str, str]]
    eager_recipes: ClassVar[tuple[str, ...]]
    hardships: ClassVar[Mapping[str, Label]] = {}
    """The op's own families."""
    stretch: ClassVar[int] = 16
    """The tokens in a tile."""
    headroom: ClassVar[int] = 1
    """A factor on FP32's unit roundoff, where the orders of sound sums differ much."""

    def __init__(self, contract: Contract, source: "Op | None" = None) -> None:
        """`source` is an op with the same cases, whose suite and references are then shared."""
        self.contract = contract
        self._source = source
        self.declared: Reading = {**self.standard, **dict(contract.conventions)}
        self._references: WeakKeyDictionary[Trial, Reference] = WeakKeyDictionary()
        self.validate()

    @abstractmethod
    def validate(self) -> None:
        """Refuses a contract that makes no sense for this op."""

    # The cases

    @abstractmethod
    def suite(self) -> Iterable[Trial]: ...

    @abstractmethod
    def axes(self, name: str, inputs: Arrays) -> str:
        """A letter for each axis of an input or output: (b)atch, (h)ead, (g)roup, (t)oken, or -."""

    @abstractmethod
    def adopt(self, inputs: Arrays) -> tuple[Arrays, str]:
        """A user's case as the suite would have it, and its dtype."""

    def from_model(self, inputs: Arrays, recipe: Mapping[str, Any]) -> Arrays:
        """A captured case, whose inputs follow its model's recipe, in the declared conventions."""
        return inputs

    def features_of(self, inputs: Arrays) -> Iterator[str]:
        """The features that these inputs need."""
        if self.extent(inputs, "b") > 1:
            yield "batches"
        if any(name.startswith(UPSTREAM) for name in inputs):
            yield "gradients"
        yield from (f for f, keyword in self.keywords.items() if inputs.get(keyword) is not None)

    @cached_property
    def trials(self) -> tuple[Trial, ...]:
        if self._source:
            return self._source.trials
        return tuple(t for t in self.suite() if all(map(self.tries, t.features)))

    def tries(self, feature: str) -> bool:
        opted_out = self.features[feature] is Need.OPT_IN and feature not in self.contract.supports
        return not opted_out and feature not in self.contract.lacks

    def requires(self, feature: str) -> bool:
        return self.features[feature] is Need.REQUIRED or feature in self.contract.supports

    def trial(
        self, name: str, family: str, dtype: str, inputs: Arrays, *features: str, **how: Any
    ) -> Trial:
        needed = tuple(dict.fromkeys([*features, *self.features_of(inputs)]))
        return Trial(f"{name}-{dtype}", family, dtype, inputs, needed, **how)

    def relative(self, of: Trial, name: str, family: str, *features: str, **how: Any) -> Trial:
        """A trial that must give the results of another, or their `region`."""
        same_values = not {"inputs", "region"} & how.keys()
        inputs = how.pop("inputs", None) or self.cut(of.inputs, how.get("region", {}))
        trial = self.trial(name, family, of.dtype, inputs, *features, control=of.name, **how)
        if same_values:
            self._references[trial] = self.reference(of)
        return trial

    def shared_relatives(self, of: Trial) -> Iterator[Trial]:
        """What holds for every op. `of` has several rows, and several heads if the op has any."""
        yield self.relative(of, "again", "again")
        yield self.relative(of, "row-alone", "rows", region={"b": (1, 2)})
        yield self.relative(of, "far", "far", "large_offsets", layout="far")
        for layout in ("sliced", "spaced", "columns"):
            yield self.relative(of, f"strides-{layout}", "strides", "strides", layout=layout)

    def seed(self, name: str) -> int:
        return zlib.crc32(f"{self.contract.seed} {name}".encode())

    def random(self, name: str, shape: Iterable[int], **how: Any) -> Array:
        return cases.random(tuple(shape), seed=self.seed(name), **how)

    def axes_of(self, name: str, inputs: Arrays) -> str:
        return self.axes(name.removeprefix(UPSTREAM).removeprefix(GRADIENT), inputs)

    def extent(self, inputs: Arrays, letter: str) -> int:
        """The length of the axis with this letter, and 1 if there is none."""
        lengths = [
            length
            for name, x in inputs.items()
            if isinstance(x, np.ndarray)
            for axis, length in zip(self.axes_of(name, inputs), x.shape, strict=False)
            if axis == letter
        ]
        return max(lengths, default=1)

    def cut(
        self, arrays: Arrays, region: Mapping[str, tuple[int, int]], inputs: Arrays | None = None
    ) -> Arrays:
        """A region of inputs, or of the results of `inputs`. An axis of 1 broadcasts, and stays."""

        def part(name: str, x: Array) -> Array:
            axes = zip(self.axes_of(name, inputs or arrays), x.shape, strict=False)
            return x[
                tuple(slice(*region[a]) if a in region and n > 1 else np.s_[:] for a, n in axes)
            ]

        return {n: part(n, x) if isinstance(x, np.ndarray) else x for n, x in arrays.items()}

    def shrinkable(self, trial: Trial) -> str:
        """The letters of the axes along which the trial may be cut."""
        return "bt" if self.contract.heads else "bhgt"

    def shrunk(self, trial: Trial, letter: str, start: int, stop: int) -> Trial:
        cuts = trial.cuts
        if letter == "t":
            cuts = tuple(cut - start for cut in cuts if start < cut < stop)
        return replace(trial, inputs=self.cut(trial.inputs, {letter: (start, stop)}), cuts=cuts)

    # The kernel

    @abstractmethod
    def invoke(self, fn: Callable[..., Any], arguments: Arrays, trial: Trial) -> Arrays:
        """Calls the kernel, and names what it returns."""

    def tidy(self, trial: Trial, results: Arrays) -> Arrays:
        """The results without what a kernel is free to choose."""
        return results

    def declined(self, outcomes: Mapping[str, Outcome]) -> Iterator[tuple[str, str]]:
        """The features that the results show a kernel to go without, as it may, and how."""
        return iter(())

    # The answers

    @abstractmethod
    def truth(self, trial: Trial) -> Arrays:
        """The oracle's results in FP64, under the declared conventions."""

    @abstractmethod
    def baselines(self, trial: Trial, precision: str) -> Iterable[Arrays]:
        """The results of the sound algorithms of one class."""

    @abstractmethod
    def twin(self, trial: Trial, recipe: str) -> Arrays:
        """A recipe's bits."""

    def promises(self, trial: Trial, recipe: str) -> bool:
        """Whether the case lies in the recipe's envelope."""
        return True

    def stages(self, trial: Trial) -> Arrays:
        """The oracle's and the twin's intermediates."""
        return {}

    def reference(self, trial: Trial) -> Reference:
        if self._source:
            return self._source.reference(trial)
        if trial not in self._references:
            # The reference gets a copy, or it would keep its own key alive.
            self._references[trial] = Reference(self, replace(trial))
        return self._references[trial]

    def classes(self, dtype: str) -> tuple[str, ...]:
        """The precision classes that can be told apart at this dtype."""
        return PRECISIONS

    def sound_class(self, dtype: str) -> str:
        """The loosest class that is sound for this dtype."""
        return dtype

    def class_of(self, trial: Trial, output: str, precision: str) -> str:
        """The class that binds one output of a kernel of class `precision`."""
        return precision

    def result_dtype(self, trial: Trial, output: str) -> str:
        return trial.dtype

    def ill_conditioned(self, trial: Trial) -> str:
        """Why no kernel can be blamed for its results, if so."""
        return ""

    # The diagnosis

    @abstractmethod
    def model(self, trial: Trial, reading: Reading) -> Arrays:
        """The forward results in FP64 under any reading; none if it makes no sense of the case."""

    @abstractmethod
    def alternatives(self, outcomes: Mapping[str, Outcome]) -> Iterable[Alternative]:
        """The readings to try. Those with a number take it from the outcomes."""

    def long_alternatives(self) -> Iterable[Alternative]:
        """Those that short cases cannot tell apart. They are tried on the first ordinary one."""
        return ()

    def undefined(self, trial: Trial, reading: Reading) -> bool:
        """Whether a kernel that follows the reading could give anything for this case."""
        return False

    def traits(self, trial: Trial) -> Iterator[Label]:
        """What is true of a case's shape, the sharpest first."""
        for letter, noun in (("t", "token"), ("b", "row"), ("h", "head")):
            if self.extent(trial.inputs, letter) == 1:
                yield Label("indexing", "size of 1", f"one {noun}")
        for letter, noun in (("b", "row"), ("h", "head")):
            for count in (1, 2, 4):
                if self.extent(trial.inputs, letter) > count:
                    yield Label("indexing", f"{noun}s", f"more {noun}s than {count}")

    def touches(self, trial: Trial, family: str) -> bool:
        """Whether a case of another family is hard in this family's way too."""
        return False

    def diagnose(self, examination: "Examination") -> Iterable[Fault]:
        """The op's own detectors."""
        return ()

    def clue(self, outcome: Outcome) -> str:
        """More to say about a failure, from the op's own knowledge."""
        return ""

    def explain_bits(self, trial: Trial, output: str, at: tuple[int, ...], actual: float) -> str:
        """How an element could come to differ from eager's."""
        return ""


class WrongReturnError(Exception):
    """The kernel returned something else than the op's results."""


def named(returned: Any, names: tuple[str, ...]) -> Arrays:
    if not isinstance(returned, tuple | list) or len(returned) != len(names):
        several = isinstance(returned, tuple | list)
        got = f"{len(returned)} values" if several else f"one {type(returned).__name__}"
        raise WrongReturnError(f"got {got}, wanted ({', '.join(names)})")
    return dict(zip(names, returned, strict=True))


def with_nan(x: Array, *places: tuple[Any, ...]) -> Array:
    """A copy with NaNs whose bits are all set but the sign: an unguarded rounding carries out."""
    x = x.copy()
    for place in places:
        x.view(f"i{x.itemsize}")[place] = np.iinfo(f"i{x.itemsize}").max
    return x


def gain(got: Array, wanted: Array) -> float | None:
    """The factor on `wanted` that fits `got` best, if there is one."""
    if got is None or got.shape != wanted.shape or not wanted.any():
        return None
    factor = float(np.vdot(got.astype(np.float64), wanted) / np.vdot(wanted, wanted))
    return factor if np.isfinite(factor) and factor else None


def size_traits(size: int, noun: str) -> Iterator[Label]:
    if size & (size - 1):
        yield Label("indexing", noun, f"a {noun} that is no power of two")
    for limit in (16, 32, 64, 128):
        if size > limit:
            yield Label("indexing", noun, f"a {noun} above {limit}")
        if size < limit:
            yield Label("indexing", noun, f"a {noun} below {limit}")
        if size % limit:
            yield Label("indexing", noun, f"a {noun} that is no multiple of {limit}")


def tail_traits(tokens: int, noun: str) -> Iterator[Label]:
    for block in (128, 64, 32, 16, 8, 4, 2):
        if tokens % block:
            text = f"a length that is no multiple of {block}"
            yield Label("indexing", f"partial {noun}", text)
            if tokens > block:
                yield Label("indexing", f"partial {noun}", f"{text}, and above it")
