"""The ops that the checker knows."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeAlias

from lastbit.checker._contract import Contract, contract_of, one_of
from lastbit.checker._op import Library, Op

from .conv.op import CausalConv1d
from .gates.op import GdnGates
from .gdn.op import GatedDeltaRule
from .inverse.op import TriInverse
from .norm.gated import GatedRmsNorm
from .norm.with_rope import NormRope
from .positions.op import RopePositions
from .rope.op import Rope
from .tables.op import RopeTables

OPS: dict[str, type[Op]] = {
    op.name: op
    for op in (
        Rope,
        RopeTables,
        GatedDeltaRule,
        TriInverse,
        RopePositions,
        CausalConv1d,
        GdnGates,
        GatedRmsNorm,
        NormRope,
    )
}

OpLike: TypeAlias = str | type[Op]
"""An op's name, or what `define` returns."""


@lru_cache(maxsize=1)
def _library(op: type[Op], contract: Contract) -> Library:
    """Checking several kernels, or one after each edit, finds the references once."""
    return Library()


def class_of(op: OpLike) -> type[Op]:
    return op if isinstance(op, type) and issubclass(op, Op) else OPS[one_of("op", op, OPS)]


def op_for(op: OpLike, options: Mapping[str, Any]) -> Op:
    op = class_of(op)
    contract = contract_of(op, options)
    # Only these have a bearing on the case that some settings stand for, and on its bounds.
    shared = ("dtypes", "sizes", "heads", "conventions", "lacks", "seed")
    key = Contract(**{name: getattr(contract, name) for name in shared})
    key = replace(key, supports=tuple({"channel_gates"}.intersection(contract.supports)))
    return op(contract, _library(op, key))


def op_named(name: str, given: OpLike | None) -> type[Op]:
    """The op of a stored case. A file holds only the name of a user's own."""
    if given is None and name not in OPS:
        raise ValueError(f"op: got none, wanted the definition of {name!r}, which is not lastbit's")
    op = class_of(given or name)
    if op.name != name:
        raise ValueError(f"op: got {op.name!r}, wanted {name!r}, as stored")
    return op
