"""A user's kernel in a study. The checker drives it, so what the kernel declares holds here too."""

from collections.abc import Callable
from typing import TypeAlias

from lastbit._base.arrays import Array
from lastbit.checker._check import kernel_in
from lastbit.checker._kernel import Kernel as Driver
from lastbit.checker._kernel import ThisProcess
from lastbit.checker._ops.rope.op import GEOMETRY, ROUNDING, head_axis_of
from lastbit.checker._suite.factors import DRAW
from lastbit.checker._trial import GRADIENT, UPSTREAM

from ._shared import KERNEL, RESULTS, Inputs

Kernel: TypeAlias = Callable[..., object] | None

_USUAL_SIZE = (128, 128)
_FIRST_OPS = ("rope", "gated_delta_rule", "tri_inverse")
_MODEL_OPTIONS = (
    *("activation", "softplus", "lower_bound", "beta_factor", "one_plus_weight", "profile"),
    *("inv_freq", "layer_type", "seq_len", *GEOMETRY, *ROUNDING),
)
"""They say what a model computes, and how eager rounds. Its kernel has them built in."""


def _driver(op: str, kernel: Callable[..., object]) -> Driver:
    if not callable(kernel):
        raise TypeError(f"kernel: got {type(kernel).__name__}, wanted a function")
    if op in _FIRST_OPS:  # for the others, a case says what its model computes
        require_usual(op, kernel)
    return kernel_in(ThisProcess(kernel), op, {})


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


def usual_case(op: str, kernel: Callable[..., object], seed: int) -> Inputs:
    """The checker's plainest case for one of the layer's ops, under what the kernel declares."""
    return dict(_driver(op, kernel).op.case({"tokens": 256, DRAW: seed}).inputs)


def require_usual(op: str, kernel: Callable[..., object]) -> None:
    if conventions := kernel_in(ThisProcess(kernel), op, {}).op.contract.conventions:
        also = "wrap it in a function that converts" if op in _FIRST_OPS else "give cases for it"
        raise ValueError(
            f"kernel: got one with the conventions {dict(conventions)}, wanted HF's: {also}"
        )


def _shapes(op: str, inputs: Inputs) -> list[tuple[int, ...]]:
    if op != "gated_delta_rule":
        return [inputs[name].shape for name in RESULTS[op].values()]
    batch, _, heads, width = inputs["v"].shape
    return [inputs["v"].shape, (batch, heads, inputs["k"].shape[-1], width)]


def _call(driver: Driver, inputs: Inputs, dtype: str, shapes: dict[str, tuple[int, ...]]) -> Inputs:
    """The results that `shapes` names."""
    outcome = driver.call(driver.op.trial("study", "user", dtype, inputs))
    if outcome.problem:
        given = list(next(iter(inputs.values())).shape)
        raise ValueError(
            f"kernel: got a failure on {dtype} {given} ({outcome.error}), wanted results"
        )
    for name, shape in shapes.items():
        if (x := outcome.results.get(name)) is None or x.shape != shape:
            got = "nothing" if x is None else f"shape {list(x.shape)}"
            raise ValueError(f"kernel: got {got} for {name}, wanted shape {list(shape)}")
    return {name: outcome.results[name] for name in shapes}


def results(op: str, kernel: Kernel, inputs: Inputs) -> dict[str, tuple[Array, ...]]:
    """{KERNEL: its results as NumPy arrays}, or nothing if there is no kernel."""
    if kernel is None:
        return {}
    driver = _driver(op, kernel)
    other = {k: x for k, x in inputs.items() if k in GEOMETRY and x != driver.op.standard.get(k)}
    if op == "rope" and other:
        raise ValueError(
            f"case: got one that rotates with {other}, wanted HF's usual conventions beside a "
            "kernel; lastbit.check takes a kernel with others"
        )
    given = {name: x for name, x in inputs.items() if name not in _MODEL_OPTIONS}
    # A kernel gets q and k with their heads first. RoPE's own `adopt` sees to that.
    swapped = (head_axis_of(inputs) if op == "rope" else given.pop("unsqueeze_dim", 1)) == 2
    if swapped and op != "rope":
        given |= {name: given[name].swapaxes(1, 2) for name in "qk"}
    adopted, dtype = driver.op.adopt(given)
    shapes = dict(zip(driver.op.outputs, _shapes(op, adopted), strict=False))
    arrays = tuple(_call(driver, adopted, dtype, shapes).values())
    if op == "gated_delta_rule":
        return {KERNEL: arrays}
    as_given = (
        (x.swapaxes(1, 2) if swapped else x).reshape(inputs[name].shape)
        for name, x in zip(RESULTS[op].values(), arrays, strict=True)
        if inputs[name] is not None
    )
    return {KERNEL: tuple(as_given)}


def gradients(kernel: Callable[..., object], inputs: Inputs, upstream: Array) -> dict[str, Array]:
    """Those that autograd finds through a GDN kernel, for that gradient of its output."""
    driver = _driver("gated_delta_rule", kernel)
    if driver.device is None:
        raise ValueError("kernel: got one for NumPy, wanted one for torch, to take gradients")
    adopted, dtype = driver.op.adopt(inputs)
    shapes = {GRADIENT + name: inputs[name].shape for name in ("q", "k", "v", "g", "beta")}
    found = _call(driver, adopted | {f"{UPSTREAM}out": upstream}, dtype, shapes)
    return {name.removeprefix(GRADIENT): x for name, x in found.items()}
