"""The triangular inverse, as the checker sees it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from lastbit import _core, oracle, simulate
from lastbit._base.arrays import Array, dtype_name
from lastbit._base.foreign import Function
from lastbit._ops.inverse.spec import INVERSE
from lastbit._ops.tables.hf_config import ConfigLike
from lastbit.checker._op import SHARED_FEATURES, COutput, Inquiry, Label, Need, Op
from lastbit.checker._readings import Alternative, Reading, number_in
from lastbit.checker._reference import Baseline
from lastbit.checker._suite.factors import Blame, Factor, Settings, size_of
from lastbit.checker._trial import Arrays, Outcome, Trial, difference

from . import blocks, suite

_MAX_SIZE = 128
_ILL_CONDITIONED = 2.0**24

# entry, value, kind, name, text
_SLIPS = (
    ("sign", "minus", "convention", "sign", "It inverts I - L"),
    ("sign", "plus", "convention", "sign", "It inverts I + L"),
    ("result", "transposed", "convention", "transposed", "The inverse comes transposed"),
    (
        "result",
        "strict",
        "convention",
        "no diagonal",
        "The inverse comes without its unit diagonal",
    ),
    ("result", "lower", "convention", "whole inverse", "The inverse comes whole and lower"),
    *(
        ("powers", n, "formula", "truncated series", f"It sums the powers of -L up to {n} only")
        for n in (0, 1, 2, 3, 4, 5, 6, 7, 8, 15, 16, 31, 32)
    ),
    *(
        ("block", n, "formula", "blocks not joined", f"It inverts diagonal blocks of {n} only")
        for n in (8, 16, 32, 64)
    ),
)


def _mirrored(x: Array) -> Array:
    return np.ascontiguousarray(x[..., ::-1, ::-1].swapaxes(-1, -2))


def _by_rows(by_columns: Callable[[Array], Array], l: Array) -> Array:
    """Mirrored about the antidiagonal, a method by columns becomes one by rows."""
    return _mirrored(by_columns(_mirrored(l)))


def _truncated(l: Array) -> Array:
    """Tensor cores truncate their operands to TF32, so each comes out a little short."""
    short = l.astype(np.float32) * np.float32(1 - 2**-11)
    return simulate.tri_inverse(short, method="doubling", precision="tf32")


class TriInverse(Op):
    spec = INVERSE
    telltales = ({"l"},)
    c_outputs = (COutput("inverse", "l"),)
    outputs = ("inverse",)
    default_dtypes = ("float32", "bfloat16", "float16")
    limits = ("sizes",)
    headroom = 4
    standard = {"sign": "plus", "result": "lower"}
    conventions = {
        "sign": ("plus", "minus"),
        "result": ("lower", "transposed", "strict"),
    }
    features = {
        "unmasked": Need.PIECEMEAL,
        "batch_axes": Need.OPTIONAL,
        **SHARED_FEATURES,
    }
    recipes = {
        "torch": "torch's solve_triangular on Hopper, at n = 64",
        "substitution": "forward substitution by columns",
        "doubling": "block doubling",
        "fla": "FLA's solve_tril on 4 warps, at n = 16, 32 or 64",
    }
    eager_recipes = ("torch",)
    forms = ("sign",)
    nouns = {"b": "matrix", "h": "inner matrix", "t": "row"}
    suspects = {"input": ("l",), "result": ("inverse",)}
    renamed = {"result clamped": Blame("exponent range", "result clamped")}

    def validate(self) -> None:
        for size in self.contract.sizes:
            if size[0] != size[1] or size[0] > _MAX_SIZE:
                raise ValueError(f"sizes: got {size}, wanted one size of at most {_MAX_SIZE}")

    @classmethod
    def like(cls, config: ConfigLike) -> dict[str, object]:
        return {"sizes": 64}  # the chunk size is no part of a config

    def factors(self) -> Iterable[Factor]:
        return suite.factors(self)

    def build(self, settings: Settings) -> Arrays:
        return {"l": suite.matrices(self, settings)}

    def cost(self, settings: Settings) -> float:
        return int(settings["rows"]) * max(size_of(settings)[0], 16) ** 2 / 150

    def allows(self, settings: Settings) -> bool:
        return super().allows(settings) and suite.allows(settings)

    def reach(self, trial: Trial) -> dict[str, int]:
        return {"rows": self.extent(trial.inputs, "t"), "matrices": self.extent(trial.inputs, "b")}

    def axes(self, name: str, inputs: Arrays) -> str:
        return "btt" if inputs["l"].ndim == 3 else "bhtt"

    def adopt(self, inputs: Arrays) -> tuple[Arrays, str]:
        l = inputs["l"]
        oracle.condition_number(l, progress=False)  # checks the shape
        if l.shape[-1] > _MAX_SIZE:
            raise ValueError(f"l: got n = {l.shape[-1]}, wanted at most {_MAX_SIZE}")
        return {"l": l.reshape(-1, *l.shape[-2:])}, dtype_name(l.dtype)

    def shrinkable(self, trial: Trial) -> str:
        return "bh" if self.contract.sizes else "bht"

    def invoke(self, fn: Function, arguments: Arrays, trial: Trial) -> Arrays:
        returned = fn(arguments["l"])
        return {
            "inverse": arguments["l"] if returned is None and self.contract.inplace else returned
        }

    def declines(self, feature: str, outcome: Outcome, call: Callable[[Trial], Outcome]) -> str:
        if feature == "unmasked":
            masked = replace(outcome.trial, inputs={"l": np.tril(outcome.trial.inputs["l"], -1)})
            if difference(outcome.results, call(masked).results):
                return "it counts on zeros on and above the diagonal of l"
        return ""

    def _under(self, trial: Trial, reading: Reading, invert: Callable[[Array], Array]) -> Arrays:
        l = trial.inputs["l"]
        x = invert(l if reading["sign"] == "plus" else -l)
        forms = {"lower": x, "transposed": x.swapaxes(-1, -2), "strict": np.tril(x, -1)}
        return {"inverse": forms[str(reading["result"])]}

    def truth(self, trial: Trial) -> Arrays:
        results = self.model(trial, self.declared)
        if trial.family == "nan":  # only the corner is sure to be NaN, in any order of operations
            corner = np.isnan(self._under(trial, self.declared, lambda l: l)["inverse"])
            results["inverse"] = np.where(corner, np.nan, 0)
        return results

    def baselines(self, trial: Trial, precision: str) -> list[Baseline]:
        narrow = "tf32" if precision == "float16" != trial.dtype else precision
        inverses: list[Callable[[Array], Array]] = [_truncated] * (precision == "float16")
        for method in ("doubling", "substitution", "solve"):
            by_columns = partial(simulate.tri_inverse, method=method, precision=narrow)
            inverses += [by_columns, partial(_by_rows, by_columns)]
        return [partial(self._under, trial, self.declared, invert) for invert in inverses]

    def sound_class(self, dtype: str) -> str:
        return "bfloat16" if dtype == "bfloat16" else "float16"

    def ill_conditioned(self, trial: Trial) -> str:
        l = trial.inputs["l"] if self.declared["sign"] == "plus" else -trial.inputs["l"]
        condition = float(np.max(oracle.condition_number(l, progress=False)))
        return f"its condition number is {condition:.2g}" if condition > _ILL_CONDITIONED else ""

    def promises(self, trial: Trial, recipe: str) -> bool:
        if recipe == "fla":
            return trial.inputs["l"].shape[-1] in (16, 32, 64)
        return recipe != "torch" or not _core.tri_inverse(trial.inputs["l"], recipe, None)[1]

    def twin(self, trial: Trial, recipe: str) -> Arrays:
        return self._under(trial, self.declared, lambda l: _core.tri_inverse(l, recipe, None)[0])

    def model(self, trial: Trial, reading: Reading) -> Arrays:
        def invert(l: Array) -> Array:
            if "block" in reading:
                blocks = np.arange(l.shape[-1]) // number_in(reading, "block")
                l = np.where(blocks[:, None] == blocks, l, l.dtype.type(0))
            if "powers" not in reading:
                return self.spec.oracle(l, progress=False)
            x = identity = np.broadcast_to(np.eye(l.shape[-1]), l.shape)
            for _ in range(int(number_in(reading, "powers"))):
                x = identity - np.tril(l.astype(np.float64), -1) @ x
            return x

        return self._under(trial, reading, invert)

    def alternatives(self, outcome: Outcome) -> list[Alternative]:
        return [Alternative(*slip) for slip in _SLIPS]

    def inspect(self, inquiry: Inquiry) -> Label | None:
        trial, reading = inquiry.outcome.trial, inquiry.reading
        if inquiry.miss.flaw or reading != self.standard or set(inquiry.blamed) - {"size"}:
            return None
        l, true = np.tril(trial.inputs["l"], -1), self.reference(trial).truth["inverse"]
        arrays = (l, inquiry.outcome.results["inverse"], true)
        return blocks.label_of(
            *(x.reshape(-1, *x.shape[-2:])[0].astype(np.float64) for x in arrays)
        )
