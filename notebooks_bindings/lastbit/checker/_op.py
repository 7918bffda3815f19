"""What the checker must know about an op.

An op must supply its factors, a case for any settings of them, the axes of its arrays, the call,
the oracle, sound baselines and a twin. Everything under "The diagnosis" only sharpens names.
"""

import enum
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple
from weakref import WeakKeyDictionary, ref

import numpy as np

from lastbit import cases
from lastbit._base.arrays import Array
from lastbit._base.foreign import Fields, Foreign, Function
from lastbit._ops.spec import Spec
from lastbit._ops.tables.hf_config import ConfigLike

from ._contract import PRECISIONS, Contract
from ._readings import Alternative, Fit, Open, Reading
from ._reference import Baseline, Miss, Reference
from ._suite.common import MIXED_LAYOUTS
from ._suite.factors import DRAW, Blame, Choice, Factor, Setting, Settings
from ._suite.space import SMALL, Space
from ._trial import GRADIENT, UPSTREAM, Arrays, Outcome, Trial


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


class Label(NamedTuple):
    """A finding's kind and name, and a sentence that says what was seen."""

    kind: str
    name: str
    text: str


class Inquiry(NamedTuple):
    """A failure that no reading explains, for an op's own experiments."""

    outcome: Outcome
    miss: Miss
    blamed: Collection[str]
    """The factors without which it passes."""
    reading: Reading
    fits: Callable[[Arrays], bool]
    """Whether the results are these, within the bound."""
    call: Callable[[Trial], Outcome] | None


class COutput(NamedTuple):
    """A field of a C function's struct, with the shape of the input `like`, and by default its
    dtype."""

    field: str
    like: str
    dtype: str | None = None


@dataclass
class Library:
    """The cases of a suite and their references, which one kernel leaves for the next."""

    cases: dict[tuple[tuple[str, Setting], ...], Trial] = field(default_factory=dict)
    references: WeakKeyDictionary[Trial, Reference] = field(default_factory=WeakKeyDictionary)


class Op(ABC):
    """An op under one contract."""

    spec: ClassVar[Spec]
    """It gives the name and the oracle. A user's own op has none."""
    name: ClassVar[str]
    telltales: ClassVar[tuple[set[str], ...]] = ()
    """A kernel that has all the parameters of one of these is taken to be of this op."""
    c_outputs: ClassVar[tuple[COutput, ...]] = ()
    outputs: ClassVar[tuple[str, ...]]
    differentiable: ClassVar[tuple[str, ...]] = ()
    read_only: ClassVar[tuple[str, ...]] = ()
    """The inputs that even an in-place kernel must leave alone."""
    default_dtypes: ClassVar[tuple[str, ...]] = ("bfloat16", "float16", "float32")
    limits: ClassVar[tuple[str, ...]] = ()
    """Which of the contract's sizes, heads, max_tokens and token_multiple apply."""
    max_size: ClassVar[int] = 256
    standard: ClassVar[Reading] = {}
    conventions: ClassVar[Mapping[str, tuple[Hashable, ...] | Open]] = {}
    """The entries of a reading that can be declared, and their values."""
    forms: ClassVar[tuple[str, ...]] = ()
    """The conventions that change how a case's inputs are made."""
    shown_with: ClassVar[Mapping[str, str]] = {}
    """The feature without which a convention cannot be seen."""
    features: ClassVar[Mapping[str, Need]] = SHARED_FEATURES
    keywords: ClassVar[Mapping[str, str]] = {}
    """The keyword of each feature that has one."""
    recipes: ClassVar[Mapping[str, str]]
    eager_recipes: ClassVar[tuple[str, ...]]
    regimes: ClassVar[tuple[Settings, ...]] = ({},)
    extras: ClassVar[tuple[Settings, ...]] = ()
    """`Space` describes these two."""
    stretch: ClassVar[int] = 16
    """The tokens in a tile."""
    headroom: ClassVar[int] = 1
    """A factor on FP32's unit roundoff, where the orders of sound sums differ much."""
    nouns: ClassVar[Mapping[str, str]] = {}
    """What to call an axis, by its letter, if not a row, a head, a token or a lane."""
    causal: ClassVar[bool] = False
    """Whether a token's results depend on earlier tokens, and must not depend on later ones."""
    suspects: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """The inputs and outputs that a kernel may misread or miswrite together, under the noun that a
    finding uses. Each is tried shifted, rounded, scaled, clamped and so on."""
    own_factors: ClassVar[tuple[str, ...]] = ()
    """The suspects for whose scaling the op has a convention."""
    renamed: ClassVar[Mapping[str, Blame]] = {}
    """The op's own words for some of those findings."""

    def __init_subclass__(cls) -> None:
        if "spec" in vars(cls):
            cls.name = cls.spec.name

    def __init__(self, contract: Contract, library: Library | None = None) -> None:
        self.contract = contract
        self._own_library = Library()
        # Weak, since references point back to their op, and a cycle would keep gigabytes alive.
        self._shared_library = ref(library or self._own_library)
        self.declared: Reading = {**self.standard, **dict(contract.conventions)}
        self.validate()

    @property
    def library(self) -> Library:
        return self._shared_library() or self._own_library

    def validate(self) -> None:  # noqa: B027 (most contracts make sense)
        """Refuses a contract that makes no sense for this op."""

    @classmethod
    def like(cls, config: ConfigLike) -> dict[str, object]:
        """The contract's sizes and heads for a model."""
        return {}

    # The cases

    @abstractmethod
    def factors(self) -> Iterable[Factor]:
        """Of these, "dtype", "layout" and "nan" have their meaning here too. Sizes come in the
        order in which a large case gives them up."""

    @abstractmethod
    def build(self, settings: Settings) -> Arrays:
        """A case's inputs, in the declared conventions. Every factor has a setting."""

    @abstractmethod
    def cost(self, settings: Settings) -> float:
        """The work of grading a case, in the units of `Space`."""

    def allows(self, settings: Settings) -> bool:
        """Whether the settings go together."""
        return settings.get("rows", 1) == 1 or self.tries("batches")

    def cuts(self, settings: Settings) -> tuple[int, ...]:
        """The tokens at which a new call takes over the state."""
        return ()

    @abstractmethod
    def axes(self, name: str, inputs: Arrays) -> str:
        """A letter for each axis of an input or output: (b)atch, (h)ead, (g)roup, (t)oken, or -."""

    @abstractmethod
    def adopt(self, inputs: Arrays) -> tuple[Arrays, str]:
        """A user's case as the suite would have it, and its dtype."""

    def from_model(self, inputs: Arrays, recipe: Fields) -> Arrays:
        """A captured case, whose inputs follow its model's recipe, in the declared conventions."""
        return inputs

    def features_of(self, inputs: Arrays) -> Iterator[str]:
        """The features that these inputs need."""
        if self.extent(inputs, "b") > 1:
            yield "batches"
        if any(name.startswith(UPSTREAM) for name in inputs):
            yield "gradients"
        yield from (f for f, keyword in self.keywords.items() if inputs.get(keyword) is not None)

    def reach(self, trial: Trial) -> dict[str, int]:
        """The sizes of which a verdict states the largest."""
        nouns = {letter: self.noun(letter) + "s" for letter in "thb"}
        return {noun: self.extent(trial.inputs, letter) for letter, noun in nouns.items()}

    @cached_property
    def space(self) -> Space:
        factors = []
        for factor in self.factors():
            if isinstance(factor, Choice):
                tried = tuple(x for x in factor.levels if all(map(self.tries, x.features)))
                factor = replace(factor, levels=tried)
            factors.append(factor)
        return Space(factors, self.cost, self._allows, self.regimes, self.extras)

    def _allows(self, settings: Settings) -> bool:
        if settings.get("upstream", "random") != "random" and settings["backward"] == "no":
            return False
        if settings.get("upstream") == "tiny" and settings["dtype"] == "float16":
            return False
        return self.allows(settings)

    @cached_property
    def singles(self) -> list[Settings]:
        return self.space.singles(self.contract.quick)

    @cached_property
    def crossings(self) -> list[Settings]:
        return [] if self.contract.quick else self.space.crossings(self.contract.seed)

    def case(self, settings: Settings, *, keep: bool = False) -> Trial:
        """With `keep`, the case and its reference stay for the next kernel."""
        settings = self.space.departures(settings)
        if known := self.library.cases.get(tuple(settings.items())):
            return known
        full = self.space.full(settings)
        family = "hard" if self.space.hard(settings) else "ordinary"
        trial = self.trial(
            self.space.name(settings),
            "nan" if "nan" in settings else family,
            str(full["dtype"]),
            self.build(full),
            *self.space.features(settings),
            layout="broadcast" if full.get("upstream") == "sum" else full["layout"],
            cuts=self.cuts(full),
            settings=settings,
        )
        if keep:
            self.library.cases[tuple(settings.items())] = trial
        return trial

    def worth_more_calls(self, trial: Trial) -> bool:
        """Whether to repeat a case or to cut it up. A quick check does so only with small ones."""
        small = self.space.cost(trial.settings or {}) <= max(SMALL, self.space.cost({}))
        return trial.layout != "far" and (small or not self.contract.quick)

    def left_out(self) -> dict[str, str]:
        """The features that no case of the suite tries, and why."""
        tried = {feature for settings in self.singles for feature in self.space.features(settings)}
        tried.update(self.case({}, keep=True).features)
        if any(size != width for size, width in self.contract.sizes):
            tried.add("partial_width")
        if len(set(self.contract.heads or ())) > 1:
            tried.add("grouped_heads")
        reasons = {}
        for feature in self.features:
            if feature in self.contract.lacks:
                reasons[feature] = "declared as lacking"
            elif not self.tries(feature):
                reasons[feature] = "tried only if declared"
            elif feature not in tried and feature in self.contract.supports:
                raise ValueError(
                    f"supports: got {feature!r}, wanted one that the other options allow"
                )
            elif feature not in tried:
                reasons[feature] = "the other options leave no case"
        if self.contract.quick:
            reasons["large and crossed cases"] = "left out of a quick check"
        return reasons

    def tries(self, feature: str) -> bool:
        opted_out = self.features[feature] is Need.OPT_IN and feature not in self.contract.supports
        return not opted_out and feature not in self.contract.lacks

    def requires(self, feature: str) -> bool:
        return self.features[feature] is Need.REQUIRED or feature in self.contract.supports

    def trial(
        self, name: str, family: str, dtype: str, inputs: Arrays, *features: str, **how: Foreign
    ) -> Trial:
        needed = tuple(dict.fromkeys([*features, *self.features_of(inputs)]))
        return Trial(f"{name}-{dtype}", family, dtype, inputs, needed, **how)

    def seed(self, settings: Settings) -> int:
        """Cases share their random values unless their draws differ, so that an experiment changes
        one thing."""
        return zlib.crc32(f"{self.contract.seed} {settings.get(DRAW, 0)}".encode())

    def random(
        self, settings: Settings, stream: str, shape: Iterable[int], **how: Foreign
    ) -> Array:
        return cases.random(tuple(shape), seed=self.seed(settings), stream=stream, **how)

    def axes_of(self, name: str, inputs: Arrays) -> str:
        return self.axes(name.removeprefix(UPSTREAM).removeprefix(GRADIENT), inputs)

    def noun(self, letter: str) -> str:
        usual = {"b": "row", "h": "head", "g": "head", "t": "token", "-": "lane"}
        return self.nouns.get(letter, usual[letter])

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
        inputs = self.cut(trial.inputs, {letter: (start, stop)})
        return replace(trial, inputs=inputs, cuts=cuts, settings=None)

    # The kernel

    def __reduce__(self) -> tuple[Callable[..., "Op"], tuple[object, ...]]:
        """A child process gets it without the cases."""
        return type(self), (self.contract,)

    def layout_of(self, trial: Trial, name: str) -> str:
        """How one input lies in memory."""
        if trial.layout in MIXED_LAYOUTS:
            cycle = MIXED_LAYOUTS[trial.layout]
            return cycle[list(trial.inputs).index(name) % len(cycle)]
        dense = trial.layout == "broadcast" and not name.startswith(UPSTREAM)
        return "dense" if dense else trial.layout

    def writes(self, trial: Trial) -> tuple[str, ...]:
        """The inputs that the call asks the kernel to update."""
        return ("initial_state",) if trial.inputs.get("inplace_state") else ()

    @abstractmethod
    def invoke(self, fn: Function, arguments: Arrays, trial: Trial) -> Arrays:
        """Calls the kernel, and names what it returns."""

    def tidy(self, trial: Trial, results: Arrays) -> Arrays:
        """The results without what a kernel is free to choose."""
        return results

    def declines(self, feature: str, outcome: Outcome, call: Callable[[Trial], Outcome]) -> str:
        """How the results of an optional feature's first case, or of any case of a piecemeal one,
        show that the kernel goes without that feature, as it may; or nothing."""
        return ""

    # The answers

    @abstractmethod
    def truth(self, trial: Trial) -> Arrays:
        """The oracle's results in FP64, under the declared conventions."""

    def baselines(self, trial: Trial, precision: str) -> Sequence[Baseline]:
        """The sound algorithms of one class, the one with the largest errors first."""
        return ()

    def entry_bound(self, trial: Trial, output: str, precision: str) -> Array | None:
        """In place of baselines, the absolute error allowed in each element."""
        return None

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
        references = self.library.references
        if trial not in references:
            # The reference gets a copy, or it would keep its own key alive.
            references[trial] = Reference(self, replace(trial))
        return references[trial]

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

    def model(self, trial: Trial, reading: Reading) -> Arrays:
        """The forward results in FP64 under any reading; none if it makes no sense of the case.
        The inputs may have been widened to FP64."""
        return {n: x for n, x in self.truth(trial).items() if not n.startswith(GRADIENT)}

    def alternatives(self, outcome: Outcome) -> Iterable[Alternative | Fit]:
        """The op's own readings to try on a failure, the likeliest first."""
        return ()

    def undefined(self, trial: Trial, reading: Reading) -> bool:
        """Whether a kernel that follows the reading could give anything for this case."""
        return False

    def sign(self, outcome: Outcome) -> Label | None:
        """A loss of precision that shows in the bits of an ordinary case, pass or fail."""
        return None

    def inspect(self, inquiry: Inquiry) -> Label | None:
        """What the op's own measurements make of a failure."""
        return None

    def explain_bits(self, trial: Trial, output: str, at: tuple[int, ...], actual: float) -> str:
        """How an element could come to differ from eager's."""
        return ""


class WrongReturnError(Exception):
    """The kernel returned something else than the op's results."""


def named(returned: Foreign, names: tuple[str, ...]) -> Arrays:
    if not isinstance(returned, tuple | list) or len(returned) != len(names):
        several = isinstance(returned, tuple | list)
        got = f"{len(returned)} values" if several else f"one {type(returned).__name__}"
        raise WrongReturnError(f"got {got}, wanted ({', '.join(names)})")
    return dict(zip(names, returned, strict=True))


def with_nan(x: Array, *places: tuple[int | slice, ...]) -> Array:
    """A copy with NaNs whose bits are all set but the sign: an unguarded rounding carries out."""
    x = x.copy()
    for place in places:
        x.view(f"i{x.itemsize}")[place] = np.iinfo(f"i{x.itemsize}").max
    return x


def ranges(indices: Array, limit: int = 6) -> str:
    """Such as "0-3, 7"."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(texts[:limit]) + ", ..." * (len(texts) > limit)
