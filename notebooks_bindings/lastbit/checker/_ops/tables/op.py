"""RoPE's tables, as the checker sees them."""

import copy
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from lastbit._base.arrays import Array, is_tensor, numpy_dtype
from lastbit._base.foreign import Function
from lastbit._ops.tables.call import rope_tables
from lastbit._ops.tables.hf_config import ConfigLike
from lastbit._ops.tables.spec import TABLES
from lastbit.checker._contract import PRECISIONS
from lastbit.checker._kernel import parameters_of
from lastbit.checker._op import Inquiry, Label, Need, Op, named
from lastbit.checker._ops.rope.op import Rope
from lastbit.checker._readings import Alternative, Reading
from lastbit.checker._reference import MULTIPLE, UNIT_ROUNDOFF
from lastbit.checker._suite.factors import Factor, Settings, size_of
from lastbit.checker._trial import Arrays, Outcome, Trial, difference

from . import measure, numbers, slips, suite

_OPTIONAL = (*suite.TYPES, *suite.YARN_VARIANTS, "mrope", "mrope_interleaved", "partial_width")
_OPTIONAL += ("implied_factor", "own_head_dim", "int32_positions")
_SPELLINGS = ("spelling_4", "spelling_5")


def angle_noise(pairs: slips.Pairs, layout: object) -> Array:
    """How far FP32 may put each angle off. A frequency errs by more units the smaller it is: as a
    power of theta, through its exponent, and as a running product, through the pairs before it."""
    entries = np.arange(len(pairs.frequencies))
    pair = {"half": entries % max(len(entries) // 2, 1), "adjacent": entries // 2, "pair": entries}
    size = np.abs(pairs.frequencies)
    units = 1 + np.abs(np.log(np.where(size > 0, size, 1))) + pair[str(layout)] / 8
    return UNIT_ROUNDOFF["float32"] * (1 + units * np.abs(pairs.positions) * size)


def ignored_spelling(
    op: Op, feature: str, outcome: Outcome, call: Callable[[Trial], Outcome]
) -> str:
    """`Op.declines` for any op that takes a config."""
    if feature in _SPELLINGS:
        both = op.case({**(outcome.trial.settings or {}), "spelling": "both"})
        if difference(outcome.results, call(both).results):
            return "it silently gives other results for a config with only that version's keys"
    return ""


class RopeTables(Op):
    spec = TABLES
    telltales = ({"config"},)
    outputs = ("cos", "sin")
    read_only = ("position_ids",)
    default_dtypes = ("float32", "bfloat16")
    limits = ("sizes",)
    stretch = 1
    nouns = {"h": "entry"}
    standard = {"layout": "half"}
    conventions = {"layout": ("half", "adjacent", "pair")}
    forms = ("layout",)
    features = {
        **dict.fromkeys((*_OPTIONAL, *_SPELLINGS), Need.OPTIONAL),
        "batches": Need.REQUIRED,
        "odd_sizes": Need.PIECEMEAL,
        "strides": Need.PIECEMEAL,
    }
    recipes = {"hf-hopper": "those of lastbit.rope_tables, which are HF's steps on Hopper"}
    eager_recipes = ("hf-hopper",)
    extras = (
        *({"scaling": x, "reach": 20000} for x in ("dynamic", "longrope")),
        *({"scaling": x, "reach": n} for x in ("dynamic", "longrope") for n in (4095, 4096)),
        {"mrope": "interleaved", "size": "128x128", "theta": "10000000", "reach": 32767},
        {"theta": "10000000", "reach": 262143},
        *({"mrope": x, "rows": n} for x in ("blocks", "interleaved") for n in (1, 3)),
        {"scaling": "longrope-attention-factor", "reach": 20000},
        {"scaling": "dynamic", "reach": 20000, "order": "falling"},
    )

    def validate(self) -> None:
        for size, width in self.contract.sizes:
            if width % 2 or not 8 <= width <= size:
                raise ValueError(
                    f"sizes: got a rotary width of {width}, wanted an even 8 to {size}"
                )

    @classmethod
    def like(cls, config: ConfigLike) -> dict[str, object]:
        return {"sizes": Rope.like(config)["sizes"]}

    def factors(self) -> Iterable[Factor]:
        return suite.factors(self)

    def build(self, settings: Settings) -> Arrays:
        return {"config": suite.config(settings), "position_ids": suite.positions(self, settings)}

    def cost(self, settings: Settings) -> float:
        return int(settings["rows"]) * int(settings["tokens"]) * size_of(settings)[1] / 48

    def allows(self, settings: Settings) -> bool:
        return super().allows(settings) and suite.allows(settings)

    def reach(self, trial: Trial) -> dict[str, int]:
        sizes = {noun: n for noun, n in super().reach(trial).items() if noun in ("tokens", "rows")}
        return sizes | {"positions": int(trial.inputs["position_ids"].max()) + 1}

    def axes(self, name: str, inputs: Arrays) -> str:
        """An entry counts as a head, so that each is a tile of its own."""
        return "-bt"[-inputs[name].ndim :] if name == "position_ids" else "bth"

    def adopt(self, inputs: Arrays) -> tuple[Arrays, str]:
        if not isinstance(inputs["config"], dict):
            raise TypeError(f"config: got {type(inputs['config']).__name__}, wanted a dict")
        positions = np.atleast_2d(np.asarray(inputs["position_ids"]))
        return {"config": inputs["config"], "position_ids": positions}, self.contract.dtypes[0]

    def invoke(self, fn: Function, arguments: Arrays, trial: Trial) -> Arrays:
        positions, options = arguments["position_ids"], {}
        if "dtype" in parameters_of(fn):
            options["dtype"] = numpy_dtype(trial.dtype)
            if is_tensor(positions):
                import torch

                options["dtype"] = getattr(torch, trial.dtype)
        return named(fn(copy.deepcopy(arguments["config"]), positions, **options), self.outputs)

    def declines(self, feature: str, outcome: Outcome, call: Callable[[Trial], Outcome]) -> str:
        return ignored_spelling(self, feature, outcome, call)

    def truth(self, trial: Trial) -> Arrays:
        layout = str(self.declared["layout"])
        return named(self.spec.oracle(**trial.inputs, layout=layout, progress=False), self.outputs)

    def twin(self, trial: Trial, recipe: str) -> Arrays:
        tables = rope_tables(**trial.inputs, dtype=trial.dtype, layout=str(self.declared["layout"]))
        return named(tables, self.outputs)

    def entry_bound(self, trial: Trial, output: str, precision: str) -> Array:
        pairs = slips.pairs_of(trial.inputs, self.declared)
        rounding = UNIT_ROUNDOFF[precision] / 2 * np.abs(self.reference(trial).truth[output])
        return MULTIPLE * (pairs.magnitude * angle_noise(pairs, self.declared["layout"]) + rounding)

    def classes(self, dtype: str) -> tuple[str, ...]:
        return PRECISIONS[PRECISIONS.index(dtype) :]

    def model(self, trial: Trial, reading: Reading) -> Arrays:
        try:
            return slips.model(trial.inputs, reading)
        except ValueError:  # the config makes no sense when it is read so
            return {}

    def alternatives(self, outcome: Outcome) -> Iterable[Alternative]:
        return slips.alternatives(outcome.trial.inputs["config"])

    def inspect(self, inquiry: Inquiry) -> Label | None:
        trial, results = inquiry.outcome.trial, inquiry.outcome.results
        if inquiry.miss.flaw not in ("", "bias") or not (
            wanted := self.model(trial, inquiry.reading)
        ):
            return None
        if any(np.shape(results.get(name, ())) != x.shape for name, x in wanted.items()):
            return None
        pairs = slips.pairs_of(trial.inputs, inquiry.reading)
        noise = angle_noise(pairs, inquiry.reading["layout"]) + UNIT_ROUNDOFF[trial.dtype]
        got = results["cos"].astype(np.float64) + 1j * results["sin"].astype(np.float64)
        arrays = (pairs.positions, wanted["cos"] + 1j * wanted["sin"], got, MULTIPLE * noise)
        table = measure.Table(pairs.frequencies, *(x.reshape(-1, x.shape[-1]) for x in arrays))
        given, positions = slips.parameters_of(trial.inputs["config"]), trial.inputs["position_ids"]
        rope_type = str(given["rope_type"]) if "scaling" in inquiry.blamed else ""
        axes = positions.reshape(3, -1) if positions.ndim == 3 else None
        from_config = partial(numbers.sentences, trial.inputs, inquiry.reading)
        return measure.label_of(table, rope_type, axes, from_config)
