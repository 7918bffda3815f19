"""RoPE, as the checker sees it."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from lastbit import oracle
from lastbit._base.arrays import dtype_name, numpy_dtype
from lastbit._base.foreign import Fields, Foreign, Function, Keywords
from lastbit._evidence.case_file import with_recipe
from lastbit._ops.rope.call import rope, rope_backward
from lastbit._ops.rope.spec import ROPE
from lastbit._ops.tables.config import read_rope_config
from lastbit._ops.tables.hf_config import ConfigLike, count, text_model
from lastbit.checker._contract import PRECISIONS, one_of
from lastbit.checker._op import SHARED_FEATURES, COutput, Inquiry, Label, Need, Op, named
from lastbit.checker._readings import Alternative, Fit, Reading, number_in
from lastbit.checker._reference import Baseline
from lastbit.checker._suite.factors import Blame, Factor, Settings, size_of
from lastbit.checker._trial import GRADIENT, UPSTREAM, Arrays, Outcome, Trial, difference

from . import readings, suite

_ARRAYS = ("q", "k", "cos", "sin")
_GRADIENTS = (GRADIENT + "q", GRADIENT + "k")
GEOMETRY = ("pairing", "table", "rotated", "negate_sin")
"""The keywords of `lastbit.rope` that say which lanes and table entries meet."""
ROUNDING = ("rounding", "round_tables", "backward", "grad_zeros")
"""Those that only decide the bits."""


def head_axis_of(inputs: Arrays) -> int | None:
    """`unsqueeze_dim`, once a case without a batch axis has been given one."""
    axis: int | None = inputs.get("unsqueeze_dim")
    return axis + 1 if axis is not None and axis in (0, 1) and inputs["cos"].ndim == 2 else axis


class Rope(Op):
    spec = ROPE
    telltales = ({"cos"},)
    c_outputs = (COutput("q_out", "q"), COutput("k_out", "k"))
    outputs = ("q_out", "k_out")
    differentiable = ("q", "k")
    read_only = ("cos", "sin")
    limits = ("sizes", "heads")
    standard = readings.STANDARD
    conventions = readings.CONVENTIONS
    forms = ("pairing", "negate_sin", "table", "layout")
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
    regimes = ({}, {"tokens": 1})
    extras = suite.EXTRAS
    suspects: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "tables": ("cos", "sin"),
        "cos": ("cos",),
        "sin": ("sin",),
        "inputs": ("q", "k"),
        "outputs": ("q_out", "k_out"),
        "q": ("q",),
        "k": ("k",),
    }
    own_factors = ("tables", "inputs", "outputs", "q", "k")
    renamed: ClassVar[Mapping[str, Blame]] = {
        "tables shifted": Blame("indexing", "position offset"),
        "sin ignored": Blame("formula", "no sine"),
    }

    def validate(self) -> None:
        for size, width in self.contract.sizes:
            if width % 2 or width > size:
                raise ValueError(
                    f"sizes: got a rotary width of {width}, wanted an even one of at most {size}"
                )

    @classmethod
    def like(cls, config: ConfigLike) -> dict[str, object]:
        model = text_model(config)
        old_keys = {"n_head": "num_attention_heads", "n_embd": "hidden_size"}
        fields = {
            **model.family.defaults,
            **{old_keys.get(k, k): x for k, x in model.fields.items()},
        }
        kinds = fields.get("layer_types") or ["full_attention"]
        layer_type = "full_attention" if "full_attention" in kinds else kinds[0]
        width = read_rope_config(config, layer_type).width
        heads = count("like: num_attention_heads", fields.get("num_attention_heads"))
        size = fields.get("qk_rope_head_dim") or fields.get("head_dim")
        size = size or count("like: hidden_size", fields.get("hidden_size")) // heads
        key_heads = count("like: num_key_value_heads", fields.get("num_key_value_heads", heads))
        if "num_key_value_heads" in model.nulls:
            key_heads = heads
        return {"sizes": [(count("like: head_dim", size), width)], "heads": (heads, key_heads)}

    def factors(self) -> Iterable[Factor]:
        return suite.factors(self)

    def build(self, settings: Settings) -> Arrays:
        return suite.build(self, settings)

    def cost(self, settings: Settings) -> float:
        vectors = int(settings["rows"]) * int(settings["heads"]) * int(settings["tokens"])
        return vectors * size_of(settings)[0] / 128 * (2 if settings["backward"] == "yes" else 1)

    def allows(self, settings: Settings) -> bool:
        return super().allows(settings) and suite.allows(settings)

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

    def from_model(self, inputs: Arrays, recipe: Fields) -> Arrays:
        """Refuses a contract under which a kernel could pass, and yet not serve that model."""
        rounding = {name: x for name, x in recipe.items() if name in ROUNDING}
        if rounding and self.contract.exact is True:
            raise ValueError(
                f"got one from a model with {rounding}, wanted exact= to name a recipe: "
                f"exact=True asks for the bits of {self.eager_recipes[0]}"
            )
        own = with_recipe(inputs, recipe)
        geometry: Keywords = {name: own.get(name, self.standard[name]) for name in GEOMETRY}
        as_read = inputs | {name: own[name] for name in self.read_only}
        arrays, dtype = self.adopt(as_read)
        true = self.spec.oracle(
            **arrays, unsqueeze_dim=self._head_axis({}), **geometry, progress=False
        )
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

    def invoke(self, fn: Function, arguments: Arrays, trial: Trial) -> Arrays:
        options = {name: x for name, x in arguments.items() if name not in _ARRAYS}
        returned = fn(*(arguments[name] for name in _ARRAYS), **options)
        if returned is None and self.contract.inplace:
            returned = arguments["q"], arguments["k"]
        return named(returned, self.outputs)

    def declines(self, feature: str, outcome: Outcome, call: Callable[[Trial], Outcome]) -> str:
        trial = outcome.trial
        if feature == "lane_angles":
            tied = {name: trial.inputs[name].copy() for name in self.read_only}
            first, second = readings.members(
                tied["cos"].shape[-1], self.declared["pairing"] == "adjacent"
            )
            for table in tied.values():
                table[..., second] = table[..., first]
            with_tied = call(replace(trial, inputs=trial.inputs | tied))
            if not difference(outcome.results, with_tied.results):
                return "it reads one table entry for each pair, which suits most models"
        if feature == "gradients":
            untouched = {GRADIENT + "q": trial.inputs[UPSTREAM + "q_out"]}
            if not difference(untouched, outcome.results):
                return "it writes its results unseen by autograd, whose gradient is then wrong"
        return ""

    def _through(
        self,
        trial: Trial,
        forward: Function,
        backward: Function | None,
        inputs: Arrays | None = None,
        **options: Foreign,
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
        for name in results:
            factor = number_in(self.declared, f"{name.removeprefix(GRADIENT)[0]}_factor")
            if factor != 1:
                results[name] = (results[name].astype(np.float64) * factor).astype(
                    results[name].dtype
                )
        return results

    def truth(self, trial: Trial) -> Arrays:
        return self._through(trial, self.spec.oracle, oracle.rope_backward, progress=False)

    def _narrowed(self, trial: Trial, precision: str) -> Arrays:
        narrow = numpy_dtype(precision)
        arrays = {n: x.astype(narrow) for n, x in trial.inputs.items() if isinstance(x, np.ndarray)}
        return self._through(trial, rope, rope_backward, trial.inputs | arrays)

    def baselines(self, trial: Trial, precision: str) -> list[Baseline]:
        if precision != trial.dtype:  # a looser class, to name a failure by
            return [partial(self._narrowed, trial, precision)]
        return [
            partial(self._through, trial, rope, rope_backward, rounding=name, round_tables=True)
            for name in ("step", "addcmul", "wide")
        ]

    def classes(self, dtype: str) -> tuple[str, ...]:
        return PRECISIONS[PRECISIONS.index(dtype) :]

    def promises(self, trial: Trial, recipe: str) -> bool:
        # Kernels of one recipe differ in the dtype that they return for wider tables.
        return "float32_tables" not in trial.features or self.requires("float32_tables")

    def twin(self, trial: Trial, recipe: str) -> Arrays:
        # Only eager's forward recipe settles the backward one.
        return self._through(
            trial, rope, rope_backward if recipe == "step" else None, rounding=recipe
        )

    def model(self, trial: Trial, reading: Reading) -> Arrays:
        if readings.width_of(trial.inputs, reading) > trial.inputs["q"].shape[-1]:
            return {}
        return readings.model(trial.inputs, reading, self._head_axis(trial.inputs))

    def alternatives(self, outcome: Outcome) -> Iterable[Alternative | Fit]:
        return readings.alternatives(self.declared["table"] not in readings.HALF_WIDTH_TABLES)

    def inspect(self, inquiry: Inquiry) -> Label | None:
        if inquiry.miss.output.startswith(GRADIENT):
            return self._backward_slip(inquiry)
        return None if inquiry.miss.flaw else self._wrong_partners(inquiry)

    def _backward_slip(self, inquiry: Inquiry) -> Label | None:
        """Whether the gradients are the forward map of the upstream ones."""
        inputs = inquiry.outcome.trial.inputs
        inputs = inputs | {name: inputs[f"{UPSTREAM}{name}_out"] for name in "qk"}
        for name, negate_sin, text in (
            ("sine negated", True, "by the negated sine, which needs a pair's angles to agree"),
            ("not reversed", False, "the same way as the forward pass"),
        ):
            reading = {**self.declared, "negate_sin": negate_sin != self.declared["negate_sin"]}
            turned = readings.model(inputs, reading, self._head_axis(inputs)).values()
            if inquiry.fits(dict(zip(_GRADIENTS, turned, strict=True))):
                return Label("backward", name, f"The backward pass turns {text}")
        return None

    def _wrong_partners(self, inquiry: Inquiry) -> Label | None:
        """Turns each unit vector by a quarter, which shows the lane that it is paired with."""
        settings = inquiry.outcome.trial.settings
        if inquiry.call is None or settings is None or set(inquiry.blamed) - {"size"}:
            return None
        trial = suite.quarter_turn(self, self.space.full(settings))
        got, true = inquiry.call(trial).results.get("q_out"), self.model(trial, inquiry.reading)
        if got is None or not true or got.shape != true["q_out"].shape:
            return None
        head_axis = self._head_axis(trial.inputs)
        found, wanted = (np.moveaxis(x, head_axis, 1)[0, 0] != 0 for x in (got, true["q_out"]))
        moved = np.flatnonzero((found != wanted).any(1) & (found.sum(1) == 1) & ~found.diagonal())
        partial_width = readings.width_of(trial.inputs, self.declared) < got.shape[-1]
        if not len(moved):
            return None
        lane = moved[0]
        text = (
            f"A quarter turn takes lane {lane} to lane {found[lane].argmax()}, not to lane "
            f"{wanted[lane].argmax()}"
        )
        return Label("convention", "rotary width" if partial_width else "pairing", text)

    def explain_bits(self, trial: Trial, output: str, at: tuple[int, ...], actual: float) -> str:
        if output not in self.outputs:
            return ""
        values = {recipe: float(self.twin(trial, recipe)[output][at]) for recipe in self.recipes}
        giving = [recipe for recipe, value in values.items() if value == actual]
        true = f"The true value is {self.reference(trial).truth[output][at]:.9g}"
        if not giving:
            return f"{true}, and no known order of roundings gives this one"
        return f"{true}; the recipe {giving[0]} gives this one ({self.recipes[giving[0]]})"
