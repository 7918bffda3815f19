"""Real HF eager, from the installed transformers, behind lastbit's own argument names."""

import importlib
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from lastbit._base.arrays import Array


def available() -> bool:
    return all(importlib.util.find_spec(name) for name in ("torch", "transformers"))


def _modeling() -> ModuleType:
    """Qwen3.5's code, or in releases before it that of Qwen3-Next, which has the same functions."""
    family = "qwen3_5" if importlib.util.find_spec("transformers.models.qwen3_5") else "qwen3_next"
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def wrappers(outermost: Any) -> Iterator[Any]:
    """One of HF's functions, and then each thing inside it down to the eager body.

    The wrappers silently call FLA or a hub kernel if one imports. Where the `kernels` package is
    installed the outermost is a torch module, whose `forward` has the function in its closure.
    """
    inner = outermost
    while inner is not None:
        yield inner
        if hasattr(inner, "kernel_layer_name") and hasattr(type(inner), "forward"):
            inner = inspect.getclosurevars(type(inner).forward).nonlocals.get("func")
        else:
            inner = None if inspect.ismethod(inner) else getattr(inner, "__wrapped__", None)


def body_of(outermost: Any) -> Callable[..., Any]:
    body: Callable[..., Any] = [*wrappers(outermost)][-1]
    return body


def function(name: str) -> Callable[..., Any]:
    """The eager body of one of Qwen3.5's functions."""
    return body_of(getattr(_modeling(), name))


def rope(q: Array, k: Array, cos: Array, sin: Array, unsqueeze_dim: int = 1) -> Any:
    return function("apply_rotary_pos_emb")(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)


def _rule(name: str, q: Array, k: Array, v: Array, g: Array, beta: Array, **options: Any) -> Any:
    if (group := v.shape[2] // k.shape[2]) > 1:  # HF's layer expands the key heads for the rule
        q, k = (x.repeat_interleave(group, dim=2) for x in (q, k))
    options = {"initial_state": None, "output_final_state": False} | options
    return function(name)(q, k, v, g=g, beta=beta, **options)


def chunk_gated_delta_rule(*arrays: Array, **keywords: Any) -> Any:
    return _rule("torch_chunk_gated_delta_rule", *arrays, **keywords)


def recurrent_gated_delta_rule(*arrays: Array, **keywords: Any) -> Any:
    return _rule("torch_recurrent_gated_delta_rule", *arrays, **keywords)


def tri_inverse(l: Array) -> Array:
    """`solve_triangular(I + L, I)`, in FP32 as HF solves."""
    import torch

    identity = torch.eye(l.shape[-1], device=l.device)
    system = identity + l.float().tril(-1)
    return torch.linalg.solve_triangular(system, identity.expand_as(system), upper=False).to(
        l.dtype
    )


def causal_conv1d(
    x: Array, weight: Array, bias: Array = None, activation: str | None = "silu"
) -> Array:
    return function("causal_conv1d_fn")(x, weight, bias, activation)


def causal_conv1d_update(
    x: Array, state: Array, weight: Array, bias: Array = None, activation: str | None = "silu"
) -> Array:
    return function("causal_conv1d_update")(x, state, weight, bias, activation)
