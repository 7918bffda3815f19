"""Finds the ops in the source of a GDN layer, and sends them to the methods of `Stretch`.

The layer's own code still runs, with its projections, masks and cache. An expression is replaced
only if it is one that lastbit knows. Some values are then made later than the code asks for them,
so wherever anything but the next op reads one, `Stretch.read` is called on it first.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from ..gdn_swap import is_rule_or_kda
from ..swap import StaysEager
from .source import OPS, Tree, assign_call, child_called, last_name, match, reroute, targets_of

CONV, CONV_UPDATE = "causal_conv1d_fn", "causal_conv1d_update"
CONV_HELPER = "causal_conv1d_forward"
"""Newer releases call the two through this function."""
_STRETCH = "_lastbit_stretch"

_DECAY = "-A_log_.float().exp() * F.softplus(a_.float() + dt_bias_)"
_BETA = ("b_.sigmoid()", "torch.sigmoid(b_)")
_REPEAT = "x_.repeat_interleave(n_, dim=2)"


class GdnSites(NamedTuple):
    """What was found in a GDN layer. A module goes by the name of the layer's attribute."""

    convolutions: tuple[str, ...]
    has_gates: bool
    forget_gate: str
    """The module that makes g, as in KDA; empty if the layer's own code does."""
    beta_factor: float
    norm: str
    any_layout: bool
    """Nothing but the rule reads the convolution's result, so its layout is free."""
    one_step: bool
    """The norm always follows the rule, and nothing after it needs what went before."""


def calls_rule(name: str) -> bool:
    """Older releases keep the rules on the layer, without the prefix."""
    return is_rule_or_kda(name) or is_rule_or_kda(f"torch_{name}")


def _keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((x.value for x in call.keywords if x.arg == name), None)


def _variables(node: ast.AST | None) -> list[ast.Name]:
    names = [x for x in ast.walk(node) if isinstance(x, ast.Name)] if node else []
    return [name for name in names if isinstance(name.ctx, ast.Load)]


def _convolutions(tree: Tree) -> list[ast.Call]:
    calls = tree.calls(lambda name: name in (CONV, CONV_UPDATE, CONV_HELPER))
    return [call for call in calls if isinstance(call.func, ast.Name)]


def _reroute_convolutions(tree: Tree) -> tuple[str, ...]:
    calls = _convolutions(tree)
    names = tuple(last_name(call.func) for call in calls)
    for call, name in zip(calls, names, strict=True):
        reroute(call, f"{_STRETCH}.{name}")
    return names


def conv_helper(tree: Tree) -> tuple[str, ...]:
    """Gives the function a stretch as its first parameter, and names the functions it calls."""
    for call in _convolutions(tree):
        returned = [tree.parents[x] for x in tree.readers([call])]
        at_once = last_name(call.func) == CONV or returned == [tree.parents[call]]
        if not at_once or not all(isinstance(x, ast.Return) for x in returned):
            raise StaysEager(f"{CONV_HELPER} does more than to return the convolution's result")
    tree.definition.args.posonlyargs.insert(0, ast.arg(_STRETCH))
    return _reroute_convolutions(tree)


class _GdnLayer:
    """The ops around the calls of the rule. Nothing is changed before `rewrite`."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self.rules = tree, tree.calls(calls_rule)
        for rule in self.rules:
            plain = len(rule.args) == 3 and _keyword(rule, "g") and _keyword(rule, "beta")
            if not plain or len(targets_of(tree.parents[rule])) != 2:
                raise StaysEager("it calls the rule in a form that is not known")
        self._find_gates()
        self.repeats = [
            statement
            for slot in (0, 1)
            for statement, uses in self._made_for(self._in_slot(slot), _REPEAT).items()
            if uses <= self._in_slot(slot)
        ]
        heads = self._in_slot(0) | self._in_slot(1) | self._in_slot(2)
        heads |= {holes["x"] for x in self.repeats if (holes := match(x.value, _REPEAT))}
        # Each set holds the expressions in which the layer's own code reads that value.
        self.conv_readers = tree.readers(_convolutions(tree)) - heads
        self.out_readers, self.state_readers = (tree.readers(self._results(i)) for i in (0, 1))
        self.norm, self.store = self._find_norm(), self._find_store()

    def _in_slot(self, slot: int | str) -> set[ast.AST | None]:
        return {x.args[slot] if isinstance(slot, int) else _keyword(x, slot) for x in self.rules}

    def _made_for(
        self, wanted: set[ast.AST | None], *patterns: str
    ) -> dict[ast.Assign, set[ast.AST]]:
        """The assignments that fit a pattern and have a use among `wanted`, with all their uses."""
        fitting = [x for x in self.tree.assignments() if match(x[0].value, *patterns) is not None]
        found: dict[ast.Assign, set[ast.AST]] = {x[0]: {*self.tree.uses(*x)} for x in fitting}
        return {statement: uses for statement, uses in found.items() if uses & wanted}

    def _find_gates(self) -> None:
        for_g, for_beta = self._in_slot("g"), self._in_slot("beta")
        self.decays = self._made_for(for_g, _DECAY)
        made = self._made_for(for_g, "module_(x_)")
        self.forget_gates = {x: uses for x, uses in made.items() if child_called(x.value, 1)}
        self.doublings = {
            x: uses
            for x, uses in self._made_for(for_beta, "x_ * 2.0").items()
            if match(x.value, f"{targets_of(x)[0]} * 2.0") is not None
        }
        for_beta |= {name for x in self.doublings for name in _variables(x.value)}
        self.betas = self._made_for(for_beta, *_BETA)
        for_both = [*self.decays, *self.forget_gates, *self.betas]
        self.has_gates = (
            (len(for_both), len(self.betas)) == (2, 1)
            and all(statement in self.tree.body for statement in for_both)
            and len(self.doublings) <= 1
        )
        every = self.decays | self.forget_gates | self.doublings | self.betas
        self.gate_readers = {x for uses in every.values() for x in uses} - for_g - for_beta

    def _results(self, which: int) -> Iterator[ast.AST]:
        for statement in map(self.tree.parents.__getitem__, self.rules):
            yield from self.tree.uses(statement, targets_of(statement)[which])

    def _find_norm(self) -> ast.Call | None:
        """The call `self.norm(out, gate)`."""
        calls = [x for x in self.tree.calls(bool) if child_called(x, 2)]
        calls = [x for x in calls if x.args[0] in self.out_readers]
        if len(calls) != 1:
            return None
        self.out_readers.remove(calls[0].args[0])
        return calls[0]

    def _find_store(self) -> ast.Call | None:
        """The statement that gives the final state to the cache."""
        calls = self.tree.calls(lambda name: name == "update_recurrent_state")
        if len(calls) != 1 or not isinstance(self.tree.parents[store := calls[0]], ast.Expr):
            return None
        # A state is in FP32 already, so such a cast does not read it.
        holes = match(store.args[0], "x_.to(torch.float32)", "x_") if store.args else None
        if not holes or holes["x"] not in self.state_readers:
            return None
        self.state_readers.remove(holes["x"])
        return store

    def _readers_in_a_step(self) -> set[ast.AST] | None:
        """Where the code needs a value or a state that a step in one launch has not made yet.
        None if the step would never make it."""
        tree, convolutions = self.tree, _convolutions(self.tree)
        updates = [x for x in convolutions if last_name(x.func) != CONV]
        if self.norm is None or self.store is None or len(updates) != 1:
            return None
        last = tree.parents[self.norm]
        while not isinstance(last, ast.stmt):
            last = tree.parents[last]
        later = list(tree.after(tree.parents[updates[0]]))
        if last not in later or last not in tree.body:
            return None
        between = [x for statement in later[: later.index(last)] for x in ast.walk(statement)]
        readers = self.conv_readers | self.out_readers | self.state_readers
        if not {*readers, self.store} <= {*between} or ast.Return in map(type, between):
            return None
        # Any other call that gets the cache, or one of its states, may look at them.
        states = [self.store.func, *self._in_slot("initial_state")]
        states += updates[0].args[1:2] if last_name(updates[0].func) == CONV_UPDATE else []
        names = {name.id for x in states for name in _variables(x)}
        ours = {*self.rules, *ast.walk(self.store)}
        calls = [x for x in between if isinstance(x, ast.Call) and x not in ours]
        return readers | {x for call in calls for x in _variables(call) if x.id in names}

    def rewrite(self) -> GdnSites:
        tree, in_a_step = self.tree, self._readers_in_a_step() if self.has_gates else None
        sites = GdnSites(
            convolutions=_reroute_convolutions(tree),
            has_gates=self.has_gates,
            forget_gate="".join(child_called(x.value, 1) for x in self.forget_gates),
            beta_factor=2.0 if self.doublings else 1.0,
            norm=child_called(self.norm, 2) if self.norm else "",
            any_layout=not self.conv_readers,
            one_step=in_a_step is not None,
        )
        for reader in (in_a_step or set()) | (self.gate_readers if self.has_gates else set()):
            tree.wrap(reader, f"{_STRETCH}.read")
        if self.has_gates:
            self._rewrite_gates()
        for statement in self.repeats:
            _assign(statement, "repeat", _REPEAT)
        for call in self.rules:
            reroute(call, f"{_STRETCH}.rule", call.func)
        if self.norm:
            reroute(self.norm, f"{_STRETCH}.norm", self.norm.func)
        if sites.one_step and self.store:
            reroute(self.store, f"{_STRETCH}.store", self.store.func)
            for view in tree.views:
                if isinstance(view, ast.Call) and (holes := match(view.func, "x_.reshape")):
                    reroute(view, f"{_STRETCH}.reshape", holes["x"])
        tree.begin_with(f"{_STRETCH} = {OPS}.begin()")
        return sites

    def _rewrite_gates(self) -> None:
        for statement in self.decays:
            _assign(statement, "decay", _DECAY)
        for statement in self.forget_gates:
            _assign(statement, "forget_gate", "module_(x_)")
        for statement in self.betas:
            _assign(statement, "beta", *_BETA)
        for statement in self.doublings:
            _assign(statement, "doubled", "beta_ * 2.0")


def _assign(statement: ast.Assign, method: str, *patterns: str) -> None:
    """The method takes what is in the pattern's holes, in the order in which that is evaluated."""
    holes = match(statement.value, *patterns)
    assert holes is not None
    assign_call(statement, f"{_STRETCH}.{method}", *holes.values())


def gdn_layer(tree: Tree) -> GdnSites:
    return _GdnLayer(tree).rewrite()
