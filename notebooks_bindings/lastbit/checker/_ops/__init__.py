"""The checker's class for each op that has a spec."""

import importlib
import inspect
import pkgutil
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from typing import TypeAlias

from lastbit._base.foreign import Fields
from lastbit._ops.registry import SPECS
from lastbit.checker._contract import Contract, contract_of, one_of
from lastbit.checker._op import Library, Op


def _classes() -> dict[str, type[Op]]:
    """The classes that name a spec, which are in the op.py of each folder here."""
    folders = [found.name for found in pkgutil.iter_modules(__path__) if found.ispkg]
    modules = [importlib.import_module(f".{folder}.op", __name__) for folder in folders]
    classes = [x for module in modules for _, x in inspect.getmembers(module, inspect.isclass)]
    return {x.name: x for x in classes if issubclass(x, Op) and "spec" in vars(x)}


_CLASSES = _classes()
OPS = {
    name: _CLASSES[name] for name, spec in SPECS.items() if not (spec.gradients_of or spec.fused)
}

OpLike: TypeAlias = str | type[Op]
"""An op's name, or what `define` returns."""


@lru_cache(maxsize=1)
def _library(op: type[Op], contract: Contract) -> Library:
    """Checking several kernels, or one after each edit, finds the references once."""
    return Library()


def class_of(op: OpLike) -> type[Op]:
    return op if isinstance(op, type) and issubclass(op, Op) else OPS[one_of("op", op, OPS)]


def op_for(op: OpLike, options: Fields) -> Op:
    op = class_of(op)
    contract = contract_of(op, options)
    # Only these have a bearing on the case that some settings stand for, and on its bounds.
    shared = ("dtypes", "sizes", "heads", "conventions", "lacks", "seed", "quick", "precision")
    key = Contract(**{name: getattr(contract, name) for name in shared})
    key = replace(key, supports=tuple({"channel_gates"}.intersection(contract.supports)))
    return op(contract, _library(op, key))


def op_named(name: str, given: OpLike | None) -> type[Op]:
    """The op of a stored case. A file holds only the name of a user's own."""
    if given is None and name not in SPECS:
        raise ValueError(f"op: got none, wanted the definition of {name!r}, which is not lastbit's")
    op = class_of(given or name)
    if op.name != name:
        raise ValueError(f"op: got {op.name!r}, wanted {name!r}, as stored")
    return op


def told_by(parameters: Collection[str]) -> str | None:
    """The first op that a kernel's parameters point to. A telltale yields to one that holds it."""
    fits = [(x, name) for name, op in OPS.items() for x in op.telltales if x.issubset(parameters)]
    return next((name for x, name in fits if not any(x < other for other, _ in fits)), None)
