"""Keeps torch's graphs honest: a gradient that lastbit does not give is an error, not a cut."""

import sys

from lastbit._base.arrays import Array


def compiling(x: Array) -> bool:
    """Whether `x` is a tensor that torch.compile or torch.export is tracing."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling() and isinstance(x, torch.Tensor)


def wanted(*arrays: Array) -> bool:
    """Whether autograd, in either mode, is tracking any of them."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if torch.is_grad_enabled():
        for x in arrays:
            if getattr(x, "requires_grad", False):
                return True
    forward = torch.autograd.forward_ad
    return forward._current_level >= 0 and any(
        isinstance(x, torch.Tensor) and forward.unpack_dual(x).tangent is not None for x in arrays
    )


def refuse(op: str, names: tuple[str, ...], arrays: tuple[Array, ...]) -> None:
    if not wanted(*arrays):
        return
    name = next(name for name, x in zip(names, arrays, strict=False) if wanted(x))
    raise NotImplementedError(
        f"{name}: got a tensor that requires a gradient, but lastbit.{op} gives none for it; "
        "wanted a detached tensor, or a call under torch.no_grad()"
    )


def mark_written(*arrays: Array) -> None:
    """Tells autograd that these changed in place, so that a graph that saved one refuses to run."""
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.autograd.graph.increment_version([x for x in arrays if isinstance(x, torch.Tensor)])
