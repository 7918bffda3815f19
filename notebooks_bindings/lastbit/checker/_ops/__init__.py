"""The ops that the checker knows."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from lastbit.checker._contract import Contract, contract_of, one_of
from lastbit.checker._op import Op

from .gdn.op import GatedDeltaRule
from .inverse.op import TriInverse
from .rope.op import Rope
from .tables.op import RopeTables

OPS: dict[str, type[Op]] = {op.name: op for op in (Rope, RopeTables, GatedDeltaRule, TriInverse)}


@lru_cache(maxsize=2)
def _with_references(op: str, contract: Contract) -> Op:
    """Checking several kernels, or one after each edit, finds the references once."""
    return OPS[op](contract)


def op_for(op: str, options: Mapping[str, Any]) -> Op:
    contract = contract_of(OPS[one_of("op", op, OPS)], options)
    # What is asked of a kernel has no bearing on the cases and their bounds.
    lenient = replace(contract, inplace=False, precision=None, exact=False)
    return OPS[op](contract, _with_references(op, lenient))
