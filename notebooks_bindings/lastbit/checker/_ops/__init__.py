"""The ops that the checker knows."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from lastbit.checker._contract import Contract, contract_of, one_of
from lastbit.checker._op import Library, Op

from .gdn.op import GatedDeltaRule
from .inverse.op import TriInverse
from .rope.op import Rope
from .tables.op import RopeTables

OPS: dict[str, type[Op]] = {op.name: op for op in (Rope, RopeTables, GatedDeltaRule, TriInverse)}


@lru_cache(maxsize=1)
def _library(op: str, contract: Contract) -> Library:
    """Checking several kernels, or one after each edit, finds the references once."""
    return Library()


def op_for(op: str, options: Mapping[str, Any]) -> Op:
    contract = contract_of(OPS[one_of("op", op, OPS)], options)
    # Only these have a bearing on the case that some settings stand for, and on its bounds.
    shared = ("dtypes", "sizes", "heads", "conventions", "lacks", "seed")
    key = Contract(**{name: getattr(contract, name) for name in shared})
    return OPS[op](contract, _library(op, key))
