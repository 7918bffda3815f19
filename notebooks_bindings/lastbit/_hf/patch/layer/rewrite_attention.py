"""Finds the norms of q and k and their RoPE in an attention layer, and sends them to `Heads`."""

import ast
from typing import NamedTuple

from ..rope_swap import is_rope
from .source import OPS, Tree, assign_call, child_called, last_name, match, reroute


class AttentionSites(NamedTuple):
    q_norm: str
    k_norm: str
    transposed: bool
    """The norms take [B, T, H, D], and their results are transposed for RoPE."""
    rope: str


class _NormCall(NamedTuple):
    statement: ast.Assign
    call: ast.Call
    transposed: bool


def _norm_before(tree: Tree, argument: ast.expr) -> _NormCall | None:
    """The statement `x = self.norm(...)` whose value is used only as this argument."""
    for statement, name in tree.assignments():
        if statement in tree.body and list(tree.uses(statement, name)) == [argument]:
            holes = match(statement.value, "x_.transpose(1, 2)")
            call = holes["x"] if holes else statement.value
            if isinstance(call, ast.Call) and child_called(call, 1):
                return _NormCall(statement, call, holes is not None)
    return None


def attention_layer(tree: Tree) -> AttentionSites | None:
    """None unless the layer has one call `rope(q, k, cos, sin)`, on the results of two modules."""
    ropes = [x for x in tree.calls(is_rope) if isinstance(x.func, ast.Name)]
    ropes = [x for x in ropes if isinstance(tree.parents[x], ast.Assign)]
    if len(ropes) != 1 or match(rope := ropes[0], "rope_(q_, k_, cos_, sin_)") is None:
        return None
    q, k = (_norm_before(tree, argument) for argument in rope.args[:2])
    if q is None or k is None or q.transposed != k.transposed:
        return None
    sites = AttentionSites(
        child_called(q.call, 1), child_called(k.call, 1), q.transposed, last_name(rope.func)
    )
    for norm in (q, k):
        assign_call(norm.statement, f"{OPS}.norm", norm.call.func, *norm.call.args)
    reroute(rope, f"{OPS}.rope", rope.func)
    return sites
