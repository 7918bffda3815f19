"""The triangular inverse, as the checker sees it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from lastbit import _core, cases, oracle, simulate
from lastbit._base.arrays import Array, dtype_name, numpy_dtype
from lastbit.checker._op import SHARED_FEATURES, Alternative, Label, Need, Op, size_traits, with_nan
from lastbit.checker._trial import Arrays, Outcome, Reading, Trial, difference

_DEFAULT_SIZES = (64, 32, 16)
_ODD_SIZES = (1, 2, 3, 8, 17, 33, 48, 63, 65, 128)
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
        for n in (0, 1, 2, 3, 4, 7, 8)
    ),
    *(
        ("block", n, "formula", "blocks not joined", f"It inverts diagonal blocks of {n} only")
        for n in (8, 16, 32, 64)
    ),
)


def _mirrored(x: Array) -> Array:
    return np.ascontiguousarray(x[..., ::-1, ::-1].swapaxes(-1, -2))


class TriInverse(Op):
    name = "tri_inverse"
    outputs = ("inverse",)
    default_dtypes = ("float32", "bfloat16", "float16")
    limits = ("sizes",)
    headroom = 4
    standard: ClassVar[Reading] = {"sign": "plus", "result": "lower", "powers": None, "block": None}
    conventions: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "sign": ("plus", "minus"),
        "result": ("lower", "transposed", "strict"),
    }
    features: ClassVar[Mapping[str, Need]] = {
        "unmasked": Need.OPTIONAL,
        "batch_axes": Need.OPTIONAL,
        **SHARED_FEATURES,
    }
    recipes: ClassVar[Mapping[str, str]] = {
        "torch": "torch's solve_triangular on Hopper, at n = 64",
        "substitution": "forward substitution by columns",
        "doubling": "block doubling",
    }
    eager_recipes = ("torch",)
    hardships: ClassVar[Mapping[str, Label]] = {
        "parallel": Label(
            "unstable inverse",
            "parallel keys",
            "on the matrices of near-parallel keys, as an inverse by powers of L does",
        ),
        "range": Label("exponent range", "value range", "on very large or very small entries"),
        "unmasked": Label("convention", "unmasked", "with values on and above the diagonal"),
        "axes": Label("indexing", "batch axes", "with two leading axes"),
    }

    def validate(self) -> None:
        for size in self.contract.sizes:
            if size[0] != size[1] or size[0] > _MAX_SIZE:
                raise ValueError(f"sizes: got {size}, wanted one size of at most {_MAX_SIZE}")

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(size for size, _ in self.contract.sizes) or _DEFAULT_SIZES

    def suite(self) -> Iterator[Trial]:
        for dtype in self.contract.dtypes:
            for name, family, l, *features in self._matrices(dtype == self.contract.dtypes[0]):
                signed = l if self.declared["sign"] == "plus" else 0 - l
                l = signed.astype(numpy_dtype(dtype))
                if family == "nan":
                    l = with_nan(l, (0, -1, 0))
                trial = self.trial(name, family, dtype, {"l": l}, *features)
                yield trial
                if name == "plain":
                    yield from self.shared_relatives(trial)

    def _random(self, name: str, size: int | None = None, count: int = 4, **how: Any) -> Array:
        count = count if self.tries("batches") else 1
        how = {"key_size": 64, "size": size or self.sizes[0]} | how
        return cases.tri_inverse(count=count, seed=self.seed(name), **how)["l"]

    def _matrices(self, whole: bool) -> Iterator[tuple[Any, ...]]:
        """Name, family, FP32 l and features."""
        random, n = self._random, self.sizes[0]
        if whole:
            for name, entries in (
                ("one-entry", {(1, 0): 0.5}),
                ("one-entry-2", {(2, 1): -0.75}),
                ("chain", {(1, 0): 0.5, (2, 1): 0.75}),
                ("chain-2", {(1, 0): -1, (2, 1): 0.5, (3, 2): 1}),
                ("corner", {(n - 1, 0): 0.5}),
            ):
                l = np.zeros((1, n, n), np.float32)
                for (i, j), value in entries.items():
                    l[0, i : i + 1, j : j + 1] = value * (i > j)
                yield name, "probe", l
            plain = random("plain")
            yield "plain", "ordinary", plain
            yield (
                "unmasked",
                "unmasked",
                plain + np.triu(self.random("junk", plain.shape)),
                "unmasked",
            )
            if self.tries("batches"):
                yield "two-axes", "axes", random("axes", count=6).reshape(2, 3, n, n), "batch_axes"
            for count in (1, 2, 9, 37):
                yield f"count-{count}", "ordinary", random(f"count {count}", count=count)
            for size in () if self.contract.sizes else _ODD_SIZES:
                yield f"size-{size}", "ordinary", random(f"size {size}", size), "odd_sizes"
        for size in self.sizes:
            yield f"size-{size}", "ordinary", random(f"size {size}", size)
            for name, similarity, betas in (
                ("equal-keys", 1, (0.875, 0.875)),
                ("near-keys", 0.99, (0.9, 1)),
                ("similar-keys", 0.7, (0.5, 1)),
            ):
                l = random(name, size, similarity=similarity, beta_range=betas)
                yield f"{name}-{size}", "parallel", l
        signs = np.resize(np.array([1, -1], np.float32), n)
        l = random("opposed", similarity=0.99, beta_range=(0.8, 1))
        yield "opposed-keys", "parallel", l * np.outer(signs, signs)
        yield "beta-to-2", "parallel", random("beta", similarity=0.5, beta_range=(0, 2))
        yield "ones", "parallel", np.tril(np.ones_like(l), -1)
        steps = np.abs(np.subtract.outer(np.arange(n), np.arange(n)))
        yield "decayed", "range", np.ldexp(random("decayed", similarity=0.7), -3 * steps)
        l = random("large")
        l[:, :, 0] *= 256  # the first column only, so that nothing grows
        yield "large-column", "range", l
        if n > 1:
            yield "nan", "nan", random("nan"), "nan"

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

    def invoke(self, fn: Callable[..., Any], arguments: Arrays, trial: Trial) -> Arrays:
        returned = fn(arguments["l"])
        return {
            "inverse": arguments["l"] if returned is None and self.contract.inplace else returned
        }

    def declined(self, outcomes: Mapping[str, Outcome]) -> Iterator[tuple[str, str]]:
        plain, unmasked = outcomes.get("plain"), outcomes.get("unmasked")
        if plain and unmasked and difference(plain.results, unmasked.results):
            yield "unmasked", "it counts on zeros on and above the diagonal of l"

    def _under(self, trial: Trial, reading: Reading, invert: Callable[[Array], Array]) -> Arrays:
        l = trial.inputs["l"]
        x = invert(l if reading["sign"] == "plus" else -l)
        forms = {"lower": x, "transposed": x.swapaxes(-1, -2), "strict": np.tril(x, -1)}
        return {"inverse": forms[reading["result"]]}

    def truth(self, trial: Trial) -> Arrays:
        results = self.model(trial, self.declared)
        if trial.family == "nan":  # only the corner is sure to be NaN, in any order of operations
            corner = np.isnan(self._under(trial, self.declared, lambda l: l)["inverse"])
            results["inverse"] = np.where(corner, np.nan, 0)
        return results

    def baselines(self, trial: Trial, precision: str) -> Iterator[Arrays]:
        narrow = "tf32" if precision == "float16" != trial.dtype else precision
        for method in ("substitution", "solve", "doubling"):

            def invert(l: Array, method: str = method) -> Array:
                return simulate.tri_inverse(l, method=method, precision=narrow).astype(l.dtype)

            yield self._under(trial, self.declared, invert)
            # Mirrored about the antidiagonal, a method by columns becomes one by rows.
            yield self._under(trial, self.declared, lambda l: _mirrored(invert(_mirrored(l))))
        if narrow == "tf32":  # tensor cores chop their operands, so each comes out a little short
            yield self._under(trial, self.declared, lambda l: invert(l * l.dtype.type(1 - 2**-11)))

    def sound_class(self, dtype: str) -> str:
        return "bfloat16" if dtype == "bfloat16" else "float16"

    def ill_conditioned(self, trial: Trial) -> str:
        l = trial.inputs["l"] if self.declared["sign"] == "plus" else -trial.inputs["l"]
        condition = float(np.max(oracle.condition_number(l, progress=False)))
        return f"its condition number is {condition:.2g}" if condition > _ILL_CONDITIONED else ""

    def promises(self, trial: Trial, recipe: str) -> bool:
        return recipe != "torch" or not _core.tri_inverse(trial.inputs["l"], recipe, None)[1]

    def twin(self, trial: Trial, recipe: str) -> Arrays:
        return self._under(trial, self.declared, lambda l: _core.tri_inverse(l, recipe, None)[0])

    def model(self, trial: Trial, reading: Reading) -> Arrays:
        def invert(l: Array) -> Array:
            if reading["block"]:
                blocks = np.arange(l.shape[-1]) // reading["block"]
                l = np.where(blocks[:, None] == blocks, l, 0).astype(l.dtype)
            if reading["powers"] is None:
                return oracle.tri_inverse(l, progress=False)
            x = identity = np.broadcast_to(np.eye(l.shape[-1]), l.shape)
            for _ in range(reading["powers"]):
                x = identity - np.tril(l.astype(np.float64), -1) @ x
            return x

        return self._under(trial, reading, invert)

    def alternatives(self, outcomes: Mapping[str, Outcome]) -> list[Alternative]:
        return [Alternative(*slip) for slip in _SLIPS]

    def traits(self, trial: Trial) -> Iterator[Label]:
        yield from size_traits(trial.inputs["l"].shape[-1], "matrix size")
        count = len(trial.inputs["l"])
        if count == 1:
            yield Label("indexing", "size of 1", "one matrix")
        for limit in (1, 2, 4, 8):
            if count > limit:
                yield Label("indexing", "rows", f"more matrices than {limit}")
            if count % limit:
                yield Label("indexing", "rows", f"a count that is no multiple of {limit}")
