"""A user's kernel in a study. The checker drives it, so what the kernel declares holds here too."""

from collections.abc import Callable
from typing import TypeAlias

from lastbit._base.arrays import Array
from lastbit.checker._check import kernel_in
from lastbit.checker._kernel import Kernel as Driver
from lastbit.checker._kernel import ThisProcess
from lastbit.checker._ops.rope.op import GEOMETRY, ROUNDING, head_axis_of

from ._shared import KERNEL, Inputs

Kernel: TypeAlias = Callable[..., object] | None

_USUAL_SIZE = (128, 128)


def _driver(op: str, kernel: Callable[..., object]) -> Driver:
    if not callable(kernel):
        raise TypeError(f"kernel: got {type(kernel).__name__}, wanted a function")
    driver = kernel_in(ThisProcess(kernel), op, {})
    if conventions := driver.op.contract.conventions:
        raise ValueError(
            f"kernel: got one with the conventions {dict(conventions)}, wanted HF's: "
            "wrap it in a function that converts"
        )
    return driver


def fitting(op: str, kernel: Kernel) -> Inputs:
    """Keywords for the op's case generator: BF16 heads of 128, unless the kernel rules them out."""
    contract = None if kernel is None else _driver(op, kernel).op.contract
    dtypes = contract.dtypes if contract else ("bfloat16",)
    sizes = contract.sizes if contract and contract.sizes else (_USUAL_SIZE,)
    heads = contract.heads if contract and contract.heads else (2, 2)
    names = ("head_size", "rotary_size") if op == "rope" else ("key_size", "value_size")
    return {
        "dtype": "bfloat16" if "bfloat16" in dtypes else dtypes[0],
        **dict(zip(("heads", "key_heads"), heads, strict=True)),
        **dict(zip(names, _USUAL_SIZE if _USUAL_SIZE in sizes else sizes[0], strict=True)),
    }


def _shapes(op: str, inputs: Inputs) -> list[tuple[int, ...]]:
    if op != "gated_delta_rule":
        return [inputs[name].shape for name in (("q", "k") if op == "rope" else ("l",))]
    batch, _, heads, width = inputs["v"].shape
    return [inputs["v"].shape, (batch, heads, inputs["k"].shape[-1], width)]


def results(op: str, kernel: Kernel, inputs: Inputs) -> dict[str, tuple[Array, ...]]:
    """{KERNEL: its results as NumPy arrays}, or nothing if there is no kernel."""
    if kernel is None:
        return {}
    driver = _driver(op, kernel)
    if other := {k: x for k, x in inputs.items() if k in GEOMETRY and x != driver.op.standard[k]}:
        raise ValueError(
            f"case: got one that rotates with {other}, wanted HF's usual conventions beside a "
            "kernel; lastbit.check takes a kernel with others"
        )
    recipe = GEOMETRY + ROUNDING  # it describes eager, and is no input
    adopted, dtype = driver.op.adopt({k: x for k, x in inputs.items() if k not in recipe})
    outcome = driver.call(driver.op.trial("study", "user", dtype, adopted))
    if outcome.problem:
        given = list(next(iter(adopted.values())).shape)
        raise ValueError(
            f"kernel: got a failure on {dtype} {given} ({outcome.error}), wanted results"
        )
    found = [outcome.results.get(name) for name in driver.op.outputs]
    for name, x, shape in zip(driver.op.outputs, found, _shapes(op, adopted), strict=True):
        if x is None or x.shape != shape:
            got = "nothing" if x is None else f"shape {list(x.shape)}"
            raise ValueError(f"kernel: got {got} for {name}, wanted shape {list(shape)}")
    arrays = tuple(outcome.results[name] for name in driver.op.outputs)
    return {KERNEL: _as_given(inputs, arrays) if op == "rope" else arrays}


def _as_given(inputs: Inputs, rotated: tuple[Array, ...]) -> tuple[Array, ...]:
    """The kernel got both q and k, in four axes and with their heads first."""
    swapped = head_axis_of(inputs) == 2
    return tuple(
        (x.swapaxes(1, 2) if swapped else x).reshape(inputs[name].shape)
        for name, x in zip("qk", rotated, strict=True)
        if inputs[name] is not None
    )
