"""Makes an op of a user's reference function and generator."""

import inspect
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from lastbit._base.arrays import is_tensor, to_torch
from lastbit._base.foreign import Fields, Foreign, Function
from lastbit._ops.registry import SPECS
from lastbit.checker._contract import Contract, one_of
from lastbit.checker._kernel import one_line, parameters_of
from lastbit.checker._op import Need
from lastbit.checker._ops.simple import is_float
from lastbit.checker._trial import Arrays

from .op import SIZES, OwnOp, call_generator

_PROBE = {"rows": 2, "heads": 4, "tokens": 24, "size": 64}
_LETTERS = {"rows": "b", "heads": "h", "tokens": "t"}


def define(
    name: str,
    reference: Function,
    generate: Function,
    *,
    differentiable: Sequence[str] | str = (),
    choices: Mapping[str, Sequence[Foreign]] | None = None,
) -> type[OwnOp]:
    """An op of your own, to give `check` in place of an op's name.

    Args:
        name: For the verdict and the saved cases.
        reference: The definition, in torch. It returns a tensor of floats, or a tuple of them. The
            truth is its result in FP64: every float dtype that it names then stands for FP64.
        generate: Returns one call's inputs as a dict, under the names of the reference's
            parameters. The checker sets those of its own parameters that are named `rows`, `heads`,
            `tokens`, `size`, `dtype` or `seed`, and seeds torch. Without `dtype`, it casts the
            floats itself.
        differentiable: The inputs whose gradients are checked too.
        choices: Values to try for the generator's other parameters, the usual one first.
    """
    if not (isinstance(name, str) and re.fullmatch(r"\w+", name, re.ASCII)) or name in SPECS:
        raise ValueError(f"name: got {name!r}, wanted a word that is not one of lastbit's ops")
    for argument, fn in (("reference", reference), ("generate", generate)):
        if not callable(fn):
            raise TypeError(f"{argument}: got {type(fn).__name__}, wanted a function")
    varied, choices = parameters_of(generate), dict(choices or {})
    for key, values in choices.items():
        one_of("choices", key, [x for x in varied if x not in (*SIZES, "dtype", "seed")])
        if not isinstance(values, list | tuple) or not values:
            raise TypeError(f"choices[{key!r}]: got {values!r}, wanted a list of values")
    usual = {n: _PROBE[n] for n in SIZES if n in varied} | {n: x[0] for n, x in choices.items()}

    inputs = call_generator(generate, usual, "float32", 0)
    floats = tuple(key for key, x in inputs.items() if is_float(x))
    if not floats:
        raise ValueError(f"generate: got the inputs {list(inputs)}, wanted an array of floats too")
    wanted = [differentiable] if isinstance(differentiable, str) else differentiable
    outputs = _outputs(reference, inputs)
    attributes = {
        "name": name,
        "function": staticmethod(reference),
        "generate": staticmethod(generate),
        "choices": choices,
        "floats": floats,
        "outputs": outputs,
        "positional": _positional(reference, inputs),
        "differentiable": tuple(one_of("differentiable", key, floats) for key in wanted),
        "limits": tuple(x for x, size in (("sizes", "size"), ("heads", "heads")) if size in varied),
        "features": {**OwnOp.features, **({"gradients": Need.OPTIONAL} if wanted else {})},
        "suspects": {key: (key,) for key in (*floats, *outputs)},
    }
    op: type[OwnOp] = type(name, (OwnOp,), attributes)

    def arrays(settings: Fields) -> Arrays:
        case = call_generator(generate, settings, "float32", 0)
        both = case | op(Contract()).as_written(case)
        return {key: x for key, x in both.items() if isinstance(x, np.ndarray)}

    # An axis that grows in step with one of the sizes is that size's.
    before = arrays(usual)
    letters = {key: ["-"] * x.ndim for key, x in before.items()}
    for size in usual.keys() & _LETTERS.keys():
        for key, x in arrays(usual | {size: 2 * usual[size]}).items():
            for axis, lengths in enumerate(zip(before[key].shape, x.shape, strict=True)):
                if lengths == (usual[size], 2 * usual[size]) and _LETTERS[size] not in letters[key]:
                    letters[key][axis] = _LETTERS[size]
    op.letters = {key: "".join(found) for key, found in letters.items()}
    op.elements = sum(x.size for x in before.values()) / math.prod(usual.get(n, 1) for n in SIZES)
    return op


def _positional(reference: Function, inputs: Arrays) -> tuple[str, ...]:
    """The leading parameters without a default, for which a kernel may have its own names."""
    names = []
    for name, parameter in inspect.signature(reference).parameters.items():
        by_position = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        if not (by_position and parameter.default is parameter.empty and name in inputs):
            break
        names.append(name)
    return tuple(names)


def _outputs(reference: Function, inputs: Arrays) -> tuple[str, ...]:
    from .in_dtype import plain_torch

    tensors = {n: to_torch(x.copy()) if isinstance(x, np.ndarray) else x for n, x in inputs.items()}
    leading = [tensors.pop(name) for name in _positional(reference, inputs)]
    try:
        with plain_torch():
            returned = reference(*leading, **tensors)
    except Exception as error:  # the user's code may raise anything
        raise ValueError(
            f"reference: got a failure on the inputs {list(inputs)} ({one_line(error)}), "
            "wanted results"
        ) from error
    several = isinstance(returned, tuple | list)
    for x in returned if several and returned else [returned]:
        if not (is_tensor(x) and x.is_floating_point()):
            got = x.dtype if is_tensor(x) else type(x).__name__
            raise TypeError(f"reference: got {got}, wanted tensors of floats")
    names = tuple(f"out{i}" for i in range(len(returned))) if several else ("out",)
    for name in inputs.keys() & set(names):
        raise ValueError(f"generate: got an input named {name!r}, wanted no output's name")
    return names
