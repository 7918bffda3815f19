"""A user's own op, as the checker sees it. `define` makes a subclass for each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from lastbit._base.arrays import dtype_name, is_tensor, numpy_dtype, to_numpy, to_torch
from lastbit._base.foreign import Fields, Foreign, Function, Keywords
from lastbit.checker._contract import Contract
from lastbit.checker._kernel import one_line, parameters_of
from lastbit.checker._op import SHARED_FEATURES, Need, Op
from lastbit.checker._ops import simple
from lastbit.checker._ops.simple import SimpleOp, is_float, widened, without_upstream
from lastbit.checker._readings import Reading
from lastbit.checker._suite import common
from lastbit.checker._suite.factors import DRAW, Blame, Choice, Factor, Level, Settings
from lastbit.checker._trial import GRADIENT, UPSTREAM, Arrays, Trial

SIZES = ("rows", "heads", "tokens", "size")
"""The generator's parameters that the checker varies, beside dtype and seed."""
_DRAWS = 8


def call_generator(generate: Function, settings: Fields, dtype: str, seed: int) -> Arrays:
    """Without a parameter `dtype`, the generator's floats are cast to it."""
    import torch

    from .in_dtype import plain_torch

    known = {**settings, "dtype": getattr(torch, dtype), "seed": seed}
    keywords = {name: known[name] for name in parameters_of(generate) if name in known}
    try:
        with plain_torch(seed=seed):
            made = generate(**keywords)
    except Exception as error:  # the user's code may raise anything
        raise ValueError(
            f"generate: got a failure for {keywords} ({one_line(error)}), wanted inputs"
        ) from error
    if not isinstance(made, Mapping) or not all(isinstance(name, str) for name in made):
        raise TypeError(f"generate: got {type(made).__name__}, wanted a dict of inputs by name")
    case = {name: to_numpy(x).copy() if is_tensor(x) else x for name, x in made.items()}
    if "dtype" in keywords:
        return case
    return {name: x.astype(numpy_dtype(dtype)) if is_float(x) else x for name, x in case.items()}


class OwnOp(SimpleOp):
    function: ClassVar[Function]
    """The reference."""
    generate: ClassVar[Function]
    choices: ClassVar[Mapping[str, Sequence[Foreign]]]
    floats: ClassVar[tuple[str, ...]]
    """The inputs that are arrays of floats."""
    elements: ClassVar[float]
    """Those of a case, for each unit of the product of its sizes."""

    # Whether a kernel must keep a NaN is the op's own affair: max and relu may drop one.
    features: ClassVar[Mapping[str, Need]] = {
        **SHARED_FEATURES,
        "nan": Need.OPT_IN,
        "value_range": Need.PIECEMEAL,
    }
    recipes: ClassVar[Mapping[str, str]] = {"reference": "the reference as written, on the CPU"}
    eager_recipes = ("reference",)
    extras: ClassVar[tuple[Settings, ...]] = (
        *simple.BACKWARD_EXTRAS,
        *({DRAW: 1000 + i} for i in range(_DRAWS)),
    )
    max_size = 16384
    headroom = 8  # its sums may be of any length, and in any order

    def __reduce__(self) -> tuple[Callable[..., Op], tuple[object, ...]]:
        """A child process only calls the kernel, and so needs none of the user's definition."""
        kept = ("name", "outputs", "positional", "differentiable", "letters")
        return _for_calls, ({name: getattr(self, name) for name in kept}, self.contract)

    def factors(self) -> Iterator[Factor]:
        varied = parameters_of(self.generate)
        yield common.dtypes(self.contract.dtypes)
        if "size" in varied:
            yield simple.sizes(self, "at a size of {}", (64, 128), (96, 1, 2, 17, 256, 1000, 4096))
        if "rows" in varied:
            yield common.rows(self.tries("batches"))
        if "heads" in varied:
            yield common.heads(self.contract.heads)
        if "tokens" in varied:
            yield simple.tokens()
        for name, values in self.choices.items():
            blame = Blame("flag", name)
            levels = (Level(str(i), f"with {name}={x!r}", blame) for i, x in enumerate(values))
            yield Choice(f"{name}-choice", tuple(levels))
        yield common.layouts(far=False)
        yield from common.backward() if self.differentiable else ()
        yield from simple.hard_values(self.floats, "value_range", together=len(self.floats) > 1)

    def claims_gradients(self) -> bool:
        return True  # the definition does

    def cost(self, settings: Settings) -> float:
        return float(self.elements * np.prod([int(settings.get(n, 1)) for n in SIZES]) / 256)

    def draw(self, settings: Settings) -> Arrays:
        given: Keywords = {n: int(x) for n, x in settings.items() if n in SIZES}
        given |= {n: values[int(settings[f"{n}-choice"])] for n, values in self.choices.items()}
        return call_generator(self.generate, given, str(settings["dtype"]), self.seed(settings))

    def outputs_like(self, inputs: Arrays) -> Arrays:
        return self.as_written(inputs)

    def adopt(self, inputs: Arrays) -> tuple[Arrays, str]:
        for name in self.floats:
            self.check_axes(name, inputs[name])
        return dict(inputs), dtype_name(inputs[self.floats[0]].dtype)

    def reach(self, trial: Trial) -> dict[str, int]:
        varied = parameters_of(self.generate)
        return {noun: n for noun, n in super().reach(trial).items() if noun in varied}

    def with_names(self, returned: Foreign) -> Arrays:
        """A scalar, such as a loss, is given an axis."""
        results = super().with_names(returned)
        return {n: x.reshape(1) if getattr(x, "ndim", 1) == 0 else x for n, x in results.items()}

    def shrinkable(self, trial: Trial) -> str:
        """An array of integers may point into any axis."""
        arrays = [x for x in trial.inputs.values() if isinstance(x, np.ndarray)]
        return "bt" if all(map(is_float, arrays)) else ""

    def truth(self, trial: Trial) -> Arrays:
        from .in_dtype import in_float64

        inputs = {name: widened(x) if is_float(x) else x for name, x in trial.inputs.items()}
        return self._evaluated(inputs, in_float64())

    def forward(self, trial: Trial) -> Arrays:
        return self.truth(trial)

    def model(self, trial: Trial, reading: Reading) -> Arrays:
        try:
            return self.truth(replace(trial, inputs=without_upstream(trial.inputs)))
        except ValueError:  # the diagnosis has changed an input into what the reference refuses
            return {}

    def twin(self, trial: Trial, recipe: str) -> Arrays:
        return self.as_written(trial.inputs)

    def as_written(self, inputs: Arrays) -> Arrays:
        from .in_dtype import plain_torch

        return self._evaluated(inputs, plain_torch())

    def _evaluated(self, inputs: Arrays, context: AbstractContextManager[None]) -> Arrays:
        import torch

        try:
            with context:
                tensors = {
                    n: to_torch(x.copy()) if isinstance(x, np.ndarray) else x
                    for n, x in inputs.items()
                }
                upstream = [tensors.pop(n) for n in inputs if n.startswith(UPSTREAM)]
                wanted = self.differentiable if upstream else ()
                leaves = {n: tensors[n].requires_grad_() for n in wanted if tensors[n] is not None}
                clones = {name: x.clone() for name, x in leaves.items()}
                results = self.with_names(self.returned(self.function, tensors | clones))
                if leaves:
                    found = torch.autograd.grad([*results.values()], [*leaves.values()], upstream)
                    results |= {GRADIENT + n: x for n, x in zip(leaves, found, strict=True)}
                return {name: np.array(to_numpy(x), order="C") for name, x in results.items()}
        except Exception as error:  # the user's code may raise anything
            shapes = {n: list(x.shape) for n, x in inputs.items() if isinstance(x, np.ndarray)}
            raise ValueError(
                f"reference: got a failure on {shapes} ({one_line(error)}), wanted results"
            ) from error

    @cached_property
    def _result_dtypes(self) -> dict[str, dict[str, str]]:
        """Those that the reference gives its outputs, for each set of dtypes and options."""
        return {}

    def result_dtype(self, trial: Trial, output: str) -> str:
        if output.startswith(GRADIENT):
            return super().result_dtype(trial, output)
        kinds = repr([getattr(x, "dtype", x) for x in trial.inputs.values()])
        if kinds not in self._result_dtypes:
            results = self.as_written(trial.inputs)
            self._result_dtypes[kinds] = {n: dtype_name(x.dtype) for n, x in results.items()}
        return self._result_dtypes[kinds][output]


def _for_calls(attributes: Keywords, contract: Contract) -> Op:
    op: Op = type(attributes["name"], (OwnOp,), attributes)(contract)
    return op
