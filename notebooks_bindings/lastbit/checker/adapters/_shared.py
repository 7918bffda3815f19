"""What the adapters have in common."""

import importlib
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from lastbit._base.arrays import Array
from lastbit.checker._check import Declared
from lastbit.checker._kernel import SETUP

Pair: TypeAlias = tuple[Array, Array]


def needs(*libraries: str | Callable[[], object]) -> Callable[[Declared], Declared]:
    """Loads modules, or calls loaders, before a check: a missing library is no kernel's fault."""

    def set_up() -> None:
        for library in libraries:
            importlib.import_module(library) if isinstance(library, str) else library()

    def decorate(fn: Declared) -> Declared:
        setattr(fn, SETUP, set_up)
        return fn

    return decorate


def with_unit_diagonal(l: Array) -> Array:
    return np.where(np.eye(l.shape[-1], dtype=bool), l.dtype.type(1), l)


def for_each_row(position_ids: Array, x: Array) -> Array:
    """In int32, and repeated if the rows of x share them."""
    shape = (*position_ids.shape[:-2], len(x), position_ids.shape[-1])
    return np.broadcast_to(position_ids, shape).astype(np.int32)


def zero_state(k: Array, v: Array, sequences: int) -> Array:
    """[N, H, V, K], for a kernel that must be given a state."""
    return np.zeros((sequences, v.shape[2], v.shape[3], k.shape[3]), np.float32)
