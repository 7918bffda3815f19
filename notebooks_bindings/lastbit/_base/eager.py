"""Finds HF's eager functions, those in plain torch, in the installed transformers."""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Iterator
from types import ModuleType

from .foreign import Foreign, Function


def available() -> bool:
    return all(importlib.util.find_spec(name) for name in ("torch", "transformers"))


@functools.cache
def _modeling() -> ModuleType:
    """Qwen3.5's code, or in releases before it that of Qwen3-Next, which has the same functions."""
    family = "qwen3_5" if importlib.util.find_spec("transformers.models.qwen3_5") else "qwen3_next"
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def wrappers(outermost: object) -> Iterator[Foreign]:
    """One of HF's functions, and then each thing inside it down to the eager body.

    The wrappers silently call FLA or a hub kernel if one imports. Where the `kernels` package is
    installed the outermost is a torch module, whose `forward` has the function in its closure.
    """
    inner: Foreign = outermost
    while inner is not None:
        yield inner
        if hasattr(inner, "kernel_layer_name") and hasattr(type(inner), "forward"):
            inner = inspect.getclosurevars(type(inner).forward).nonlocals.get("func")
        else:
            inner = None if inspect.ismethod(inner) else getattr(inner, "__wrapped__", None)


def body_of(outermost: object) -> Function:
    body: Function = [*wrappers(outermost)][-1]
    return body


def function(name: str) -> Function:
    """The eager body of one of Qwen3.5's functions."""
    found = getattr(_modeling(), name, None)
    if found is None:
        raise ImportError(f"transformers: got a release with no eager {name}, wanted 5.17 or later")
    return body_of(found)
