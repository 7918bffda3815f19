"""What torch is doing just now. torch is never imported here: without it there are no tensors."""

import sys
from collections.abc import Iterable

from lastbit._base.arrays import Array


def transforming() -> bool:
    """Whether a torch.func transform or forward-mode autograd is active."""
    torch = sys.modules["torch"]
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return bool(forward_mode or torch._C._are_functorch_transforms_active())


def watching() -> bool:
    """Whether a tracer or a dispatch mode sees each of torch's operators, as they run."""
    native = sys.modules["torch"]._C
    return bool(
        native._len_torch_dispatch_stack()
        or native._is_tracing()
        or (
            native._is_torch_function_mode_enabled()
            and native._dispatch_tls_is_dispatch_key_included(native.DispatchKey.PreDispatch)
        )
    )


def needs_operator(x: object) -> bool:
    """Whether torch has to see a call on `x`, which it would not if the kernel were just run."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x, torch.Tensor):
        return False
    return torch.compiler.is_compiling() or watching() or transforming()


def tracked(arrays: Iterable[object]) -> bool:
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


def refuse_gradients(**arrays: object) -> None:
    """A gradient that lastbit does not give is an error, and not a cut in the graph."""
    for name, x in arrays.items():
        if tracked([x]):
            raise NotImplementedError(
                f"{name}: got a tensor that requires a gradient, but lastbit gives none for it; "
                "wanted a detached tensor, or a call under torch.no_grad()"
            )


def require_overwritable(name: str, x: Array) -> None:
    """Autograd's own refusals of a write to a tracked tensor, made before anything is written."""
    views = sys.modules["torch"]._C._autograd
    base = x._base
    if (x if base is None else base).is_leaf:
        got = "a leaf that requires a gradient, or a view of one"
    elif base is not None and views._get_creation_meta(x) != views.CreationMeta.DEFAULT:
        got = "a view that autograd forbids changing, such as one from split or chunk"
    else:
        return
    raise ValueError(
        f"{name}: got {got}, wanted an intermediate result or a slice with inplace=True"
    )


def mark_written(*arrays: object) -> None:
    """Tells autograd that these changed in place, so that a graph that saved one refuses to run."""
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.autograd.graph.increment_version([x for x in arrays if isinstance(x, torch.Tensor)])
