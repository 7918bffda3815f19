"""The operators in `torch.library`, which torch's compiler and tracers keep whole.

A call through it costs more than a small kernel takes, so ops come here only when they must.
Arguments are checked when the operator runs, by the same code as in any other call.
"""

import functools
import threading
from collections.abc import Callable

import torch

from . import autograd
from .operator import OPERATORS, Operator, Results, flatten

_registering = threading.Lock()


@functools.cache
def _register(operator: Operator[object]) -> None:
    assert operator.shapes is not None

    def on_fields(function: Callable[..., object]) -> Callable[..., object]:
        def adapted(*values: object) -> object:
            results = function(*operator.regroup(values))
            if not isinstance(results, tuple):
                return results
            return tuple(results[0].new_empty(0) if y is None else y for y in results)

        return adapted

    registered = torch.library.custom_op(
        f"lastbit::{operator.name}",
        on_fields(operator.run),
        mutates_args=operator.writes,
        schema=operator.schema(),
    )
    registered.register_fake(on_fields(operator.shapes))

    def save(ctx: object, inputs: tuple[object, ...], output: object) -> None:
        autograd.save(ctx, operator, operator.regroup(inputs), output, operator.fields)

    if operator.derivative is not None:
        registered.register_autograd(autograd.backward, setup_context=save)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def register_all() -> bool:
    """torch.compile runs this as it traces. A cached backward graph may name any operator."""
    with _registering:
        for operator in OPERATORS:
            _register(operator)
    return True


def call(operator: Operator[Results], *arguments: object) -> Results:
    register_all()
    registered: Callable[..., Results] = getattr(torch.ops.lastbit, operator.name).default
    return registered(*flatten(*arguments))
