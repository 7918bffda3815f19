"""Finds a layer's ops in the source of its `forward`, and sends them to lastbit.

The layer's own code still runs, with its projections, masks and cache. An expression is replaced
only if it is one that lastbit knows, and only if every use of its value is accounted for. In a GDN
layer the replacements are methods of `stretch.Stretch`, and in an attention layer of `heads.Heads`.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from ..gdn_swap import is_rule_or_kda
from ..rope_swap import is_rope
from ..swap import StaysEager
from .source import Tree, assign_call, last_name, match, reroute, targets_of

OPS = "_lastbit_ops"
"""The global through which the rewritten code finds the layer's swaps."""
_STRETCH = "_lastbit_stretch"
CONV, CONV_UPDATE = "causal_conv1d_fn", "causal_conv1d_update"

_DECAY = "-A_log_.float().exp() * F.softplus(a_.float() + dt_bias_)"
_BETA = ("b_.sigmoid()", "torch.sigmoid(b_)")
_REPEAT = "x_.repeat_interleave(n_, dim=2)"
_VIEWS = ("transpose", "view", "reshape")


class GdnSites(NamedTuple):
    """What was found in a GDN layer. A module goes by the name of the layer's attribute."""

    convolutions: tuple[str, ...]
    has_gates: bool
    forget_gate: str
    """The module that makes g, as in KDA; empty if the layer's own code does."""
    beta_scale: float
    norm: str
    any_layout: bool
    """Nothing but the rule reads the convolution's result, so its layout is free."""
    one_step: bool
    """Nothing reads a value between the convolution's update and the norm."""


class AttentionSites(NamedTuple):
    q_norm: str
    k_norm: str
    transposed: bool
    """The norms take [B, S, H, D], and their results are transposed for RoPE."""
    rope: str


def calls_rule(name: str) -> bool:
    """Older releases keep the rules on the layer, without the prefix."""
    return is_rule_or_kda(name) or is_rule_or_kda(f"torch_{name}")


def _child_called(node: ast.AST, arguments: int) -> str:
    """The name in `self.name(...)`, with that many plain arguments; empty for anything else."""
    if not isinstance(node, ast.Call) or node.keywords or len(node.args) != arguments:
        return ""
    if any(isinstance(x, ast.Starred) for x in node.args):
        return ""
    is_own = isinstance(node.func, ast.Attribute) and match(node.func.value, "self") is not None
    return last_name(node.func) if is_own else ""


def _keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((x.value for x in call.keywords if x.arg == name), None)


def _variables(node: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}


def _view_of(tree: Tree, node: ast.AST) -> ast.AST | None:
    """The expression around `node`, if it only views it or takes it apart."""
    parent = tree.parents[node]
    if isinstance(parent, ast.Attribute) and parent.attr in _VIEWS:
        call = tree.parents[parent]
        return call if isinstance(call, ast.Call) and call.func is parent else None
    if isinstance(parent, ast.Subscript) and parent.value is node:
        indices = parent.slice.elts if isinstance(parent.slice, ast.Tuple) else [parent.slice]
        return parent if all(isinstance(x, ast.Slice) for x in indices) else None
    if isinstance(parent, ast.Call) and match(parent.func, "torch.split") is not None:
        return parent if parent.args[0] is node else None
    return None


def _readers(tree: Tree, node: ast.AST, views: list[ast.AST]) -> Iterator[ast.AST]:
    """Follows a value through views and variables. It yields each expression that holds the value
    where something else reads it, and adds the views on the way to `views`."""
    while view := _view_of(tree, node):
        views.append(node := view)
    parent = tree.parents[node]
    if names := targets_of(parent):
        for name in names:
            for use in tree.uses(parent, name):
                yield from _readers(tree, use, views)
    elif not (isinstance(parent, ast.Attribute) and parent.attr == "shape"):
        yield node


class _GdnLayer:
    """The ops around the calls of the rule. Nothing is changed before `rewrite`."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self.rules = tree, tree.calls(calls_rule)
        for rule in self.rules:
            plain = len(rule.args) == 3 and _keyword(rule, "g") and _keyword(rule, "beta")
            if not plain or len(targets_of(tree.parents[rule])) != 2:
                raise StaysEager("it calls the rule in a form that is not known")
        self.convolutions = [
            call
            for call in tree.calls(lambda name: name in (CONV, CONV_UPDATE))
            if isinstance(call.func, ast.Name)
        ]
        self.repeats = [x for slot in (0, 1) for x in self._made_for(slot, _REPEAT)]
        self.decays = self._made_for("g", _DECAY)
        self.forget_gates = [x for x in self._made_for("g", "x_") if _child_called(x.value, 1)]
        self.scalings = [
            x
            for x in self._made_for("beta", "x_ * 2.0")
            if match(x.value, f"{targets_of(x)[0]} * 2.0") is not None
        ][:1]
        self.betas = self._made_for("beta", *_BETA, also=self.scalings)
        self.views: list[ast.AST] = []
        self.norm, self.only_normed = self._norm()

    def _in_slot(self, slot: int | str) -> list[ast.AST | None]:
        return [x.args[slot] if isinstance(slot, int) else _keyword(x, slot) for x in self.rules]

    def _made_for(
        self, slot: int | str, *patterns: str, also: list[ast.Assign] | None = None
    ) -> list[ast.Assign]:
        """The assignments that fit a pattern, and whose value is used only as that argument of the
        rule, or by the statements in `also`."""
        tree, wanted = self.tree, self._in_slot(slot)
        others = [x.value for x in also or ()]
        return [
            statement
            for statement, name in tree.assignments()
            if match(statement.value, *patterns) is not None
            and (uses := list(tree.uses(statement, name)))
            and all(use in wanted or tree.parents[use] in others for use in uses)
        ]

    def _results_readers(self, which: int) -> set[ast.AST]:
        statements = [self.tree.parents[rule] for rule in self.rules]
        uses = [use for x in statements for use in self.tree.uses(x, targets_of(x)[which])]
        return {reader for use in uses for reader in _readers(self.tree, use, self.views)}

    def _norm(self) -> tuple[ast.Call | None, bool]:
        """The call `self.norm(out, gate)`, and whether nothing else reads the rule's output."""
        readers = self._results_readers(0)
        calls = [
            call
            for reader in readers
            if isinstance(call := self.tree.parents[reader], ast.Call)
            and _child_called(call, 2)
            and call.args[0] is reader
        ]
        return (calls[0], len(readers) == 1) if len(calls) == 1 else (None, False)

    def _feeds_only_the_rule(self, convolution: ast.Call) -> bool:
        wanted = [x for slot in range(3) for x in self._in_slot(slot)]
        wanted += [holes["x"] for x in self.repeats if (holes := match(x.value, _REPEAT))]
        return all(x in wanted for x in _readers(self.tree, convolution, self.views))

    def _store(self) -> ast.Call | None:
        """The statement `cache.method(final_state, ...)`, if nothing else reads the final state."""
        readers, parents = self._results_readers(1), self.tree.parents
        if len(readers) != 1:
            return None
        (state,) = readers
        if match(cast := parents[parents[state]], "x_.to(torch.float32)") is not None:
            state = cast  # which it is already
        call = parents[state]
        if isinstance(call, ast.Call) and isinstance(parents[call], ast.Expr):
            return call if state in call.args[:1] and isinstance(call.func, ast.Attribute) else None
        return None

    def _can_wait(self, update: ast.Call, store: ast.Call) -> bool:
        """Whether the norm always follows the update, and nothing between looks at the states."""
        assert isinstance(store.func, ast.Attribute)
        allowed = [*update.args[1:2], *self._in_slot("initial_state"), store.func.value]
        watched = {name for x in allowed if x for name in _variables(x)}
        for statement in self.tree.after(self.tree.parents[update]):
            nodes = list(ast.walk(statement))
            if self.norm in nodes:
                return isinstance(statement, ast.Assign)
            for node in nodes:
                is_other_call = isinstance(node, ast.Call) and node not in (*self.rules, store)
                if isinstance(node, ast.Return) or (is_other_call and watched & _variables(node)):
                    return False
        return False

    def rewrite(self) -> GdnSites:
        free = all(map(self._feeds_only_the_rule, self.convolutions))
        has_gates = len(self.decays + self.forget_gates) == len(self.betas) == 1
        store = self._store()
        updates = [x for x in self.convolutions if last_name(x.func) == CONV_UPDATE]
        waits = store is not None and all(self._can_wait(x, store) for x in updates)
        sites = GdnSites(
            convolutions=tuple(last_name(x.func) for x in self.convolutions),
            has_gates=has_gates,
            forget_gate="".join(_child_called(x.value, 1) for x in self.forget_gates),
            beta_scale=2.0 if self.scalings else 1.0,
            norm=_child_called(self.norm, 2) if self.norm else "",
            any_layout=free,
            one_step=free and has_gates and self.only_normed and waits,
        )
        if has_gates:
            self._rewrite_gates()
        for statement in self.repeats:
            _assign(statement, "repeat", _REPEAT)
        for call in self.convolutions:
            reroute(call, f"{_STRETCH}.{last_name(call.func)}")
        for call in self.rules:
            reroute(call, f"{_STRETCH}.rule", call.func)
        if self.norm:
            reroute(self.norm, f"{_STRETCH}.norm", self.norm.func)
        if sites.one_step and store:
            reroute(store, f"{_STRETCH}.store", store.func)
            for view in dict.fromkeys(self.views):
                if isinstance(view, ast.Call) and (holes := match(view.func, "x_.reshape")):
                    reroute(view, f"{_STRETCH}.reshape", holes["x"])
        start = ast.parse(f"{_STRETCH} = {OPS}.begin()").body[0]
        for part in ast.walk(start):
            ast.copy_location(part, self.tree.definition)
        self.tree.body.insert(0, start)
        return sites

    def _rewrite_gates(self) -> None:
        for statement in self.decays:
            _assign(statement, "decay", _DECAY)
        for statement in self.forget_gates:
            assert isinstance(statement.value, ast.Call)
            reroute(statement.value, f"{_STRETCH}.forget_gate", statement.value.func)
        for statement in self.betas:
            _assign(statement, "beta", *_BETA)
        for statement in self.scalings:
            _assign(statement, "doubled", "beta_ * 2.0")


def _assign(statement: ast.Assign, method: str, *patterns: str) -> None:
    """The method takes what is in the pattern's holes, in the order in which that is evaluated."""
    holes = match(statement.value, *patterns)
    assert holes is not None
    assign_call(statement, f"{_STRETCH}.{method}", *holes.values())


def gdn_layer(tree: Tree) -> GdnSites:
    return _GdnLayer(tree).rewrite()


def attention_layer(tree: Tree) -> AttentionSites | None:
    """Finds `q, k = rope(q, k, cos, sin)`, where q and k each come straight from a module."""
    ropes = [x for x in tree.calls(is_rope) if isinstance(x.func, ast.Name)]
    if len(ropes) != 1 or match(rope := ropes[0], "rope_(q_, k_, cos_, sin_)") is None:
        return None
    found: list[tuple[ast.Assign, ast.Call, bool]] = []
    for argument in rope.args[:2]:
        for statement, name in tree.assignments():
            if statement in tree.body and list(tree.uses(statement, name)) == [argument]:
                holes = match(statement.value, "x_.transpose(1, 2)")
                norm = holes["x"] if holes else statement.value
                if isinstance(norm, ast.Call) and _child_called(norm, 1):
                    found.append((statement, norm, holes is not None))
    if (
        len(found) != 2
        or found[0][2] != found[1][2]
        
    ):
        return None
    q_norm, k_norm = (_child_called(norm, 1) for _, norm, _ in found)
    sites = AttentionSites(q_norm, k_norm, found[0][2], last_name(rope.func))
    for statement, norm, _ in found:
        assign_call(statement, f"{OPS}.norm", norm.func, *norm.args)
    reroute(rope, f"{OPS}.rope", rope.func)
    return sites
