"""RoPE, as the checker sees it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from lastbit import oracle
from lastbit._base.arrays import dtype_name, numpy_dtype
from lastbit._evidence.case_file import with_recipe
from lastbit._ops.rope.call import rope, rope_backward
from lastbit.checker._bounds import worst
from lastbit.checker._contract import PRECISIONS, one_of
from lastbit.checker._examination import Examination
from lastbit.checker._op import (
    SHARED_FEATURES,
    Alternative,
    Label,
    Need,
    Op,
    named,
    size_traits,
    tail_traits,
)
from lastbit.checker._trial import (
    GRADIENT,
    UPSTREAM,
    Arrays,
    Fault,
    Outcome,
    Reading,
    Trial,
    difference,
)

from . import readings
from .suite import Suite

_ARRAYS = ("q", "k", "cos", "sin")
_GRADIENTS = (GRADIENT + "q", GRADIENT + "k")
GEOMETRY = ("pairing", "table", "rotated", "negate_sin")
"""The keywords of `lastbit.rope` that say which lanes and table entries meet."""
ROUNDING = ("rounding", "round_tables", "backward", "grad_zeros")
"""Those that only decide the bits."""


def head_axis_of(inputs: Arrays) -> Any:
    """`unsqueeze_dim`, once a case without a batch axis has been given one."""
    axis = inputs.get("unsqueeze_dim")
    return axis + 1 if axis in (0, 1) and inputs["cos"].ndim == 2 else axis


class Rope(Op):
    name = "rope"
    outputs = ("q_out", "k_out")
    differentiable = ("q", "k")
    read_only = ("cos", "sin")
    limits = ("sizes", "heads")
    standard = readings.STANDARD
    conventions = readings.CONVENTIONS
    shown_with: ClassVar[Mapping[str, str]] = {"rotated": "partial_width"}
    features: ClassVar[Mapping[str, Need]] = {
        "gradients": Need.OPTIONAL,
        "model_layout": Need.REQUIRED,
        "partial_width": Need.OPTIONAL,
        "lane_angles": Need.OPTIONAL,
        "float32_tables": Need.OPTIONAL,
        "unsqueeze_dim": Need.OPTIONAL,
        **SHARED_FEATURES,
    }
    keywords: ClassVar[Mapping[str, str]] = {"unsqueeze_dim": "unsqueeze_dim"}
    recipes: ClassVar[Mapping[str, str]] = {
        "step": "eager's, which rounds each product and then their sum",
        "wide": "FP32 products and sum, then one cast",
        "addcmul": "x cos is rounded, and the sine term is fused into the sum",
        "addcmul_cos": "the sine term is rounded, and x cos is fused into the sum",
        "fma": "in FP32, with the sine term in an FMA",
        "fma_cos": "in FP32, with x cos in an FMA",
        "complex": "a complex64 product on CUDA",
        "once": "the exact result, rounded once",
    }
    eager_recipes = ("step",)
    hardships: ClassVar[Mapping[str, Label]] = {
        "partial": Label("convention", "rotary width", "where the tables are narrower than a head"),
        "axis": Label("flag", "unsqueeze_dim", "with unsqueeze_dim=2"),
        "range": Label("exponent range", "value range", "on very large or very small values"),
        "gain": Label("formula", "scaled tables", "where cos^2 + sin^2 is not 1, as under YaRN"),
        "lanes": Label("convention", "table layout", "where a pair's members have other angles"),
        "wide tables": Label("interface", "float32 tables", "with FP32 tables"),
    }

    def validate(self) -> None:
        for size, width in self.contract.sizes:
            if width % 2 or width > size:
                raise ValueError(
                    f"sizes: got a rotary width of {width}, wanted an even one of at most {size}"
                )

    def suite(self) -> Iterator[Trial]:
        for dtype in self.contract.dtypes:
            yield from Suite(self, dtype)

    def _head_axis(self, inputs: Arrays) -> int:
        return int(inputs.get("unsqueeze_dim", 1 if self.declared["layout"] == "bhsd" else 2))

    def axes(self, name: str, inputs: Arrays) -> str:
        if name in self.read_only:
            return "bt-"
        head = "h" if name.startswith("q") else "g"
        return f"b{head}t-" if self._head_axis(inputs) == 1 else f"bt{head}-"

    def adopt(self, inputs: Arrays) -> tuple[Arrays, str]:
        for name in inputs.keys() - {*_ARRAYS, "unsqueeze_dim"}:
            raise ValueError(
                f"got the input {name!r}, wanted only q, k, cos, sin and unsqueeze_dim"
            )
        case = {name: inputs[name] for name in _ARRAYS}
        if case["k"] is None:  # the model turns one tensor at a time
            case["k"] = case["q"]
        for name, x in case.items():
            wanted = 3 if name in self.read_only else 4
            if getattr(x, "ndim", None) == wanted - 1 and "unsqueeze_dim" in inputs:
                case[name] = x[None]  # a vision model's tokens have no batch axis
            elif getattr(x, "ndim", None) != wanted:
                got = f"shape {list(x.shape)}" if hasattr(x, "shape") else type(x).__name__
                raise ValueError(f"{name}: got {got}, wanted {wanted} axes")
        given = head_axis_of(inputs)
        if given is not None and one_of("unsqueeze_dim", given, (1, 2)) != self._head_axis({}):
            case |= {name: case[name].swapaxes(1, 2) for name in "qk"}
        return case, dtype_name(case["q"].dtype)

    def from_model(self, inputs: Arrays, recipe: Mapping[str, Any]) -> Arrays:
        """Refuses a contract under which a kernel could pass, and yet not serve that model."""
        rounding = {name: x for name, x in recipe.items() if name in ROUNDING}
        if rounding and self.contract.exact is True:
            raise ValueError(
                f"got one from a model with {rounding}, wanted exact= to name a recipe: "
                f"exact=True asks for the bits of {self.eager_recipes[0]}"
            )
        own = with_recipe(inputs, recipe)
        geometry: dict[str, Any] = {name: own.get(name, self.standard[name]) for name in GEOMETRY}
        as_read = inputs | {name: own[name] for name in self.read_only}
        arrays, dtype = self.adopt(as_read)
        true = oracle.rope(**arrays, unsqueeze_dim=self._head_axis({}), **geometry, progress=False)
        # Results decide, not names: where a table's halves are equal, several layouts agree.
        for candidate in (inputs, as_read):
            with contextlib.suppress(ValueError):  # these tables do not fit the declared layout
                found = self.truth(Trial("captured", "user", dtype, self.adopt(candidate)[0]))
                pairs = zip(found.values(), true, strict=True)
                if all(np.array_equal(x, y, equal_nan=True) for x, y in pairs):
                    return candidate
        if recipe.get("halved") and geometry["table"] == "pair":
            geometry["table"] = "first_half"
        needed = {name: x for name, x in geometry.items() if x != self.declared[name]}
        raise ValueError(
            f"got one from a model that rotates otherwise than the kernel is declared to, "
            f"wanted a kernel with the conventions {needed}"
        )

    def invoke(self, fn: Callable[..., Any], arguments: Arrays, trial: Trial) -> Arrays:
        options = {name: x for name, x in arguments.items() if name not in _ARRAYS}
        returned = fn(*(arguments[name] for name in _ARRAYS), **options)
        if returned is None and self.contract.inplace:
            returned = arguments["q"], arguments["k"]
        return named(returned, self.outputs)

    def declined(self, outcomes: Mapping[str, Outcome]) -> Iterator[tuple[str, str]]:
        free, tied = outcomes.get("lane-angles"), outcomes.get("lane-angles-tied")
        if free and tied and not difference(free.results, tied.results):
            yield "lane_angles", "it reads one table entry for each pair, which suits most models"
        if self.contract.inplace and (backward := outcomes.get("gradient")):
            upstream = {GRADIENT + "q": backward.trial.inputs[UPSTREAM + "q_out"]}
            if not difference(upstream, backward.results):
                yield (
                    "gradients",
                    "it writes in place unseen by autograd, whose gradient is then wrong",
                )

    def _through(
        self,
        trial: Trial,
        forward: Any,
        backward: Any,
        inputs: Arrays | None = None,
        **options: Any,
    ) -> Arrays:
        """Calls a pair of lastbit's own functions under the declared conventions."""
        inputs = inputs or trial.inputs
        recipe = {name: self.declared[name] for name in GEOMETRY}
        tables = [inputs["cos"], inputs["sin"]]
        if recipe["table"] in ("first_half", "even"):
            half = tables[0].shape[-1] // 2
            tables = [
                x[..., :half] if recipe["table"] == "first_half" else x[..., ::2] for x in tables
            ]
            recipe["table"] = "pair"
        shared = (*tables, self._head_axis(inputs))
        results = named(
            forward(inputs["q"], inputs["k"], *shared, **recipe | options), self.outputs
        )
        if trial.backward and backward:
            upstream = (inputs[UPSTREAM + name] for name in self.outputs)
            results |= named(backward(*upstream, *shared, **recipe | options), _GRADIENTS)
        return results

    def truth(self, trial: Trial) -> Arrays:
        return self._through(trial, oracle.rope, oracle.rope_backward, progress=False)

    def baselines(self, trial: Trial, precision: str) -> Iterator[Arrays]:
        if precision != trial.dtype:  # a looser class, to name a failure by
            narrow = numpy_dtype(precision)
            inputs = {
                n: x.astype(narrow) if hasattr(x, "dtype") else x for n, x in trial.inputs.items()
            }
            yield self._through(trial, rope, rope_backward, inputs)
            return
        for rounding in ("step", "addcmul", "wide"):
            yield self._through(trial, rope, rope_backward, rounding=rounding, round_tables=True)

    def classes(self, dtype: str) -> tuple[str, ...]:
        return PRECISIONS[PRECISIONS.index(dtype) :]

    def promises(self, trial: Trial, recipe: str) -> bool:
        # Kernels of one recipe differ in the dtype that they return for wider tables.
        return "float32_tables" not in trial.features or self.requires("float32_tables")

    def twin(self, trial: Trial, recipe: str) -> Arrays:
        # Only eager's forward recipe settles the backward one.
        return self._through(trial, rope, recipe == "step" and rope_backward, rounding=recipe)

    def model(self, trial: Trial, reading: Reading) -> Arrays:
        if readings.width_of(trial.inputs, reading) > trial.inputs["q"].shape[-1]:
            return {}
        return readings.model(trial.inputs, reading, self._head_axis(trial.inputs))

    def alternatives(self, outcomes: Mapping[str, Outcome]) -> Iterable[Alternative]:
        full_width = self.declared["table"] not in readings.HALF_WIDTH_TABLES
        return [a for a in readings.alternatives(outcomes) if full_width or a.entry != "table"]

    def traits(self, trial: Trial) -> Iterator[Label]:
        inputs = trial.inputs
        tokens, size = self.extent(inputs, "t"), inputs["q"].shape[-1]
        if len(inputs["cos"]) < len(inputs["q"]):
            yield Label("indexing", "shared tables", "one table for several rows")
        elif len(inputs["q"]) > 1:
            yield Label("indexing", "rows", "a table for each of several rows")
        if self.extent(inputs, "g") < self.extent(inputs, "h"):
            yield Label("indexing", "heads", "fewer heads in k than in q")
        if (heads := self.extent(inputs, "h")) & (heads - 1):
            yield Label("indexing", "heads", "a head count that is no power of two")
        yield from super().traits(trial)
        yield from tail_traits(tokens, "block")
        for limit in (1, 16, 32, 64, 128, 256, 512, 1024, 2048):
            if tokens > limit:
                yield Label("indexing", "long sequence", f"more tokens than {limit}")
        if readings.width_of(inputs, self.declared) < size:
            yield Label("convention", "rotary width", "tables narrower than a head")
        yield from size_traits(size, "head size")

    def diagnose(self, examination: Examination) -> Iterator[Fault]:
        for probe in examination.family("probe")[:1]:
            got = probe.results.get("q_out", np.zeros(1))
            if self.clue(probe) and (np.count_nonzero(got, axis=-1) == 1).all():
                text = "Lanes are paired in a way that no known model has"
                yield examination.fault("convention", "pairing", text, examination.open)
        failing = [o for o in examination.family("gradient") if examination.forward_is_right(o)]
        for name, negate_sin, text in (
            (
                "sine negated",
                True,
                "turns by the negated sine, which needs a pair's angles to agree",
            ),
            ("not reversed", False, "turns the same way as the forward pass"),
        ):
            if fitting := [o for o in failing if self._turns(examination, o, negate_sin)]:
                yield examination.fault("backward", name, f"The backward pass {text}", fitting)
                return

    def _turns(self, examination: Examination, outcome: Outcome, negate_sin: bool) -> bool:
        """Whether the gradients are the forward map of the upstream ones."""
        trial = outcome.trial
        inputs = trial.inputs | {name: trial.inputs[f"{UPSTREAM}{name}_out"] for name in "qk"}
        reading = {**self.declared, "negate_sin": negate_sin != self.declared["negate_sin"]}
        turned = readings.model(inputs, reading, self._head_axis(inputs)).values()
        expected = dict(zip(_GRADIENTS, turned, strict=True))
        misses = self.reference(trial).misses(
            outcome.results, examination.accepted(trial), expected
        )
        return worst(misses).excess <= 1

    def clue(self, outcome: Outcome) -> str:
        trial, got = outcome.trial, outcome.results.get("q_out")
        if (
            not trial.name.startswith(("partial-unit", "quarter-turn"))
            or got is None
            or got.shape != trial.inputs["q"].shape
        ):
            return ""
        found, wanted = (
            np.moveaxis(x, self._head_axis(trial.inputs), 1)[0, 0]
            for x in (got, self.reference(trial).truth["q_out"])
        )
        return "".join(
            f"A quarter turn takes lane {i} to the lanes {np.flatnonzero(found[i]).tolist()[:4]}, "
            f"not to {np.flatnonzero(wanted[i]).tolist()}"
            for i in np.flatnonzero(((found != 0) != (wanted != 0)).any(1))[:1]
        )

    def explain_bits(self, trial: Trial, output: str, at: tuple[int, ...], actual: float) -> str:
        if output not in self.outputs:
            return ""
        values = {recipe: float(self.twin(trial, recipe)[output][at]) for recipe in self.recipes}
        giving = [recipe for recipe, value in values.items() if value == actual]
        true = f"The true value is {self.reference(trial).truth[output][at]:.9g}"
        if not giving:
            return f"{true}, and no known order of roundings gives this one"
        return f"{true}; the recipe {giving[0]} gives this one ({self.recipes[giving[0]]})"
