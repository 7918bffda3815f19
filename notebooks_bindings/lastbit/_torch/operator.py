"""The description of an op from which its `torch.library` operator and autograd node are made."""

import inspect
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Generic, NamedTuple, TypeVar, get_args, get_origin

from lastbit._base.arrays import Array, Tensor
from lastbit._base.foreign import Foreign

Results = TypeVar("Results", covariant=True)
OPERATORS: list["Operator[object]"] = []

_TYPES: dict[object, str] = {Array: "Tensor", int: "int", float: "float", bool: "bool", str: "str"}
_TYPES |= {Array | None: "Tensor?", float | None: "float?", str | None: "str?", int | None: "int?"}
_TYPES |= {Tensor: "Tensor", Tensor | None: "Tensor?"}
_TYPES |= {tuple[float, ...]: "float[]", tuple[int, ...]: "int[]"}


class Derivative(NamedTuple):
    sources: tuple[tuple[str, ...], ...]
    """For each result, the inputs that its gradient flows to."""
    saves: tuple[str, ...]
    """The inputs whose values `backward` needs. Of other tensors it gets `dtype` and `shape`."""
    backward: Callable[..., dict[str, Array | None]]
    """Takes the results' gradients, with None for an unused one, and then the call's arguments.
    It returns the inputs' gradients by name."""


class Operator(Generic[Results]):
    """`lastbit::<name>`. `run` takes a record that holds all the arrays, and then records and plain
    values, whose annotations give the schema. It returns an array or a tuple, and none of its
    inputs. `shapes` takes the same, and returns empty tensors like a valid call's results.
    Without it there is only a node. `writes` names the inputs that `run` overwrites."""

    def __init__(
        self,
        name: str,
        run: Callable[..., Results],
        shapes: Callable[..., Results] | None,
        writes: tuple[str, ...] = (),
        derivative: Derivative | None = None,
    ) -> None:
        self.name, self.run, self.shapes = name, run, shapes
        self.writes, self.derivative = writes, derivative
        self.differentiable = tuple(dict.fromkeys(chain(*derivative.sources))) if derivative else ()
        signature = inspect.signature(run)
        self._kinds = [parameter.annotation for parameter in signature.parameters.values()]
        self.inputs: tuple[str, ...] = self._kinds[0]._fields
        self.fields: dict[str, object] = {}
        for key, kind in zip(signature.parameters, self._kinds, strict=True):
            self.fields |= kind.__annotations__ if hasattr(kind, "_fields") else {key: kind}
        returned = signature.return_annotation
        self._results = len(get_args(returned)) if get_origin(returned) is tuple else 1
        if shapes is not None:
            OPERATORS.append(self)

    def schema(self) -> str:
        arguments = (
            f"Tensor(w{i}!) {name}" if name in self.writes else f"{_TYPES[kind]} {name}"
            for i, (name, kind) in enumerate(self.fields.items())
        )
        return f"({', '.join(arguments)}) -> ({', '.join(['Tensor'] * self._results)})"

    def regroup(self, values: Iterable[object]) -> list[Foreign]:
        """`run`'s arguments, from what `flatten` made of them."""
        rest = iter(values)
        return [
            kind(*islice(rest, len(kind._fields))) if hasattr(kind, "_fields") else next(rest)
            for kind in self._kinds
        ]


def flatten(*arguments: object) -> list[object]:
    """torch takes no records, so each is spread into its fields."""
    values: list[object] = []
    for argument in arguments:
        values += list(argument) if isinstance(argument, tuple) else [argument]
    return values
