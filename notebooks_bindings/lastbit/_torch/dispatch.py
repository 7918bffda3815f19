"""Runs an op in the cheapest way that keeps torch's graphs true."""

from typing import NamedTuple

import numpy as np

from . import state
from .operator import Operator, Results


def call(operator: Operator[Results], inputs: NamedTuple, *options: object) -> Results:
    """`operator.run(inputs, *options)`: through `torch.library` while torch compiles or traces, as
    an autograd node if a gradient is wanted, and otherwise as it is. Through `torch.library`, an
    empty tensor stands for a result of None."""
    if not state.unobserved(inputs):
        tracked = needs_gradients(operator, inputs)
        if state.needs_operator(inputs[0]):
            import lastbit._torch.library as library

            return library.call(operator, inputs, *options)
        if tracked:
            import lastbit._torch.autograd as autograd

            return autograd.call(operator, inputs, *options)
    results = operator.run(inputs, *options)
    for name in operator.writes:
        state.mark_written(getattr(inputs, name))
    return results


def needs_gradients(operator: Operator[object], inputs: NamedTuple) -> bool:
    """Whether autograd wants any. One that the operator cannot give is refused."""
    state.refuse_tangents(inputs)
    if not state.tracked(inputs):
        return False
    # Not `_asdict`, which torch 2.6 cannot compile.
    given = {name: getattr(inputs, name) for name in operator.inputs}
    state.refuse_gradients(**{k: x for k, x in given.items() if k not in operator.differentiable})
    for name, x in given.items():
        if isinstance(x, np.ndarray):
            raise TypeError(f"{name}: got ndarray, wanted a torch tensor for autograd")
    return True
