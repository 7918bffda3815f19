"""What torch is doing just now. torch is never imported here: without it there are no tensors."""

import sys
from collections.abc import Iterable
from typing import NamedTuple

from lastbit._base.arrays import Tensor, is_tensor


def transforming() -> bool:
    """Whether a torch.func transform or forward-mode autograd is active."""
    torch = sys.modules["torch"]
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return bool(forward_mode or torch._C._are_functorch_transforms_active())


def watching() -> bool:
    """Whether a tracer or a dispatch mode sees each of torch's operators, as they run."""
    native = sys.modules["torch"]._C
    if native._len_torch_dispatch_stack() or native._is_tracing():
        return True
    return bool(native._dispatch_tls_is_dispatch_key_included(native.DispatchKey.PreDispatch))


def exporting() -> bool:
    """Whether the trace that is being compiled is for torch.export."""
    torch = sys.modules["torch"]
    if hasattr(torch.compiler, "is_exporting"):
        return bool(torch.compiler.is_exporting())
    # In torch 2.6 only a non-strict export sets the flag. A strict one runs under Dynamo.
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator
    return bool(torch.compiler._is_compiling_flag or tracer.current_tx().export)


def needs_operator(x: object) -> bool:
    """Whether torch has to see a call on `x`, which it would not if the kernel were just run."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x, torch.Tensor):
        return False
    if torch.compiler.is_compiling() or watching() or torch._C._are_functorch_transforms_active():
        return True
    # A subclass that dispatches by itself, such as a fake tensor, has no memory to hand over.
    return type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def unobserved(inputs: tuple[object, ...]) -> bool:
    """A quick test for the usual call, which neither `needs_operator` nor is `tracked`."""
    torch = sys.modules.get("torch")
    if torch is None:
        return True
    native = torch._C
    if not hasattr(native, "_any_requires_grad"):  # torch 2.6
        return False
    return not (
        torch.compiler.is_compiling()
        or (native.is_grad_enabled() and native._any_requires_grad(*inputs))
        or (type(inputs[0]) is not torch.Tensor and isinstance(inputs[0], torch.Tensor))
        or native._len_torch_dispatch_stack()
        or native._is_tracing()
        or native._is_torch_function_mode_enabled()
        or native._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def refuse_tracers(x: object) -> None:
    """For a function with no operator, of which a trace would hold only the allocations."""
    if not needs_operator(x) or (torch := sys.modules["torch"]).compiler.is_dynamo_compiling():
        return  # torch.compile ends its graph at the call, and runs it
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    if modes and not any(mode.is_infra_mode() for mode in modes) and not torch._C._is_tracing():
        return  # such as a counter of operations
    raise NotImplementedError(
        "got a tensor that torch is tracing or transforming, but an oracle or a simulation "
        "cannot be recorded; wanted a call outside the traced function"
    )


def tracked(arrays: Iterable[object]) -> bool:
    """Whether autograd is recording what happens to any of them."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.is_grad_enabled():
        for x in arrays:
            if isinstance(x, torch.Tensor) and x.requires_grad:
                return True
    return False


def refuse_tangents(inputs: NamedTuple) -> None:
    """Forward-mode autograd would take an op's tangent for zero. A transform may hide one."""
    torch = sys.modules["torch"]
    forward = torch.autograd.forward_ad
    if forward._current_level < 0:
        return
    hidden = torch._C._are_functorch_transforms_active()
    for name, x in zip(inputs._fields, inputs, strict=True):
        if is_tensor(x) and (hidden or forward.unpack_dual(x).tangent is not None):
            raise NotImplementedError(
                f"{name}: got a tensor in forward-mode autograd, for which lastbit gives no "
                "derivative; wanted a detached tensor"
            )


def refuse_gradients(**arrays: object) -> None:
    """A gradient that lastbit does not give is an error, and not a cut in the graph."""
    for name, x in arrays.items():
        if tracked([x]):
            raise NotImplementedError(
                f"{name}: got a tensor that requires a gradient, but lastbit gives none for it; "
                "wanted a detached tensor, or a call under torch.no_grad()"
            )


def require_overwritable(name: str, x: Tensor) -> None:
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
