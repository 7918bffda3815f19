"""The ops around the rule and RoPE: the convolution, the gates and the norms.

HF writes some of them into a layer's `forward`, where there is no function to swap. So
`rewrite_gdn` and `rewrite_attention` find them in its source, and the layer runs an edited copy of
its own code. `op_swap` then proves each op against the model's code before a kernel serves it.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module

from lastbit._base.eager import wrappers
from lastbit._base.foreign import Foreign, Function, Keywords

from ..binding import Additions
from ..rope_swap import is_rope
from ..swap import StaysEager, Swap, package_within, title_of
from .conv import Conv, ConvUpdate
from .gates import ChannelGates, ForgetGate, Gates
from .heads import Heads
from .modules import Prototype
from .norms import GatedNorm, HeadNorm, is_norm
from .op_swap import Policy
from .rewrite_attention import AttentionSites, attention_layer
from .rewrite_gdn import (
    CONV,
    CONV_HELPER,
    CONV_UPDATE,
    GdnSites,
    calls_rule,
    conv_helper,
    gdn_layer,
)
from .source import OPS, rewritten
from .step import Step, Stepping
from .stretch import GdnOps, Stretch
from .watching import Watching

__all__ = ["POLICIES", "Layers", "Policy"]

Made = TypeVar("Made")
SomeNorm = TypeVar("SomeNorm", bound=GatedNorm | HeadNorm)


POLICIES: "WeakKeyDictionary[Module, Policy]" = WeakKeyDictionary()
"""That of each layer which runs rewritten code just now."""


class GdnLayer:
    """What a rewritten GDN layer holds."""

    def __init__(self, ops: GdnOps, step: Step | None, policy: Policy) -> None:
        self.ops, self.step, self.policy = ops, step, policy

    def begin(self) -> Stretch:
        if self.policy.listeners:
            return Watching(self.ops)
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or self.step is None:
            return Stretch(self.ops)
        return Stepping(self.ops, self.step)


def _conv_helper(function: object, scope: Keywords) -> tuple[Function, tuple[str, ...]]:
    """Its rewritten copy, and the names of the functions that it calls."""
    *outer, body = wrappers(function)
    if package_within(function) or not all(isinstance(x, Module) for x in outer):
        raise StaysEager(f"something has wrapped or replaced {CONV_HELPER}")
    code, names = rewritten(body, conv_helper)
    copy = FunctionType(code, scope, None, body.__defaults__, body.__closure__)
    copy.__kwdefaults__ = body.__kwdefaults__
    return copy, names


class Layers:
    """Makes the swaps of one model's layers. Layers that are alike share theirs, and so share
    their self-tests and what torch.compile makes of them."""

    def __init__(self, policy: Policy, undo: ExitStack, departs: bool = False) -> None:
        """`departs` says that the rule's arithmetic is not the model's own."""
        self.policy, self.undo, self.departs = policy, undo, departs
        self.made: dict[tuple[object, ...], Foreign] = {}
        self.norms: dict[Module, GatedNorm | HeadNorm] = {}

    def additions(
        self, module: Module, forward: FunctionType | None, scope: Callable[[], Keywords]
    ) -> Additions:
        """For a module whose parent has been asked about. `scope` gives its forward's globals."""
        if module in self.norms:
            return Additions(None, self.norms[module].members)
        names = forward.__code__.co_names if forward else ()
        is_gdn = any(map(calls_rule, names))
        has_norms = sum(is_norm(getattr(module, x)) for x in names if x in module._modules) >= 2
        if forward is None or not (is_gdn or (has_norms and any(map(is_rope, names)))):
            return Additions(None, {})
        try:
            if is_gdn:
                code, gdn_sites = rewritten(forward, gdn_layer)
                ops: object = self._gdn_layer(module, forward, gdn_sites, scope())
            else:
                code, sites = rewritten(forward, attention_layer)
                if sites is None:
                    return Additions(None, {})
                ops = self._attention_layer(module, sites, scope())
        except StaysEager as reason:
            self._leave(forward, str(reason), required=is_gdn)
            return Additions(None, {})
        POLICIES[module] = self.policy
        self.undo.callback(POLICIES.pop, module)
        # A model's layers share their globals, and not all of them need share their swaps.
        name = f"{OPS}_{id(ops)}"
        scope()[name] = ops
        names = tuple(name if x == OPS else x for x in code.co_names)
        return Additions(code.replace(co_names=names), {})

    def unreached(self, module: Module, method: Function, reason: str) -> bool:
        """Hears that a method of the module cannot be swapped. True if that is now on record."""
        if module in self.norms:
            self._leave(method, reason)
        elif self.departs and any(map(calls_rule, inspect.unwrap(method).__code__.co_names)):
            raise NotImplementedError(f"lastbit.patch cannot serve {title_of(method)}: {reason}")
        return module in self.norms

    def _leave(self, forward: Function, reason: str, required: bool = True) -> None:
        if required and self.policy.strict:
            raise NotImplementedError(f"lastbit.patch cannot serve {title_of(forward)}: {reason}")
        self.policy.record.note(title_of(forward), reason)

    def _shared(self, make: Callable[..., Made], *arguments: Foreign, key: object = None) -> Made:
        """`make(*arguments)`, once for each key. The arguments are the key by default."""
        whole = (make, *arguments) if key is None else (make, key)
        if whole not in self.made:
            self.made[whole] = made = make(*arguments)
            if isinstance(made, Swap):
                self.undo.callback(made.retire)
        found: Made = self.made[whole]
        return found

    def _norm(self, kind: type[SomeNorm], module: object) -> SomeNorm | None:
        if not is_norm(module):
            return None
        prototype = Prototype(module)
        self.norms[module] = swap = self._shared(kind, prototype, self.policy, key=prototype.key)
        return swap

    def _attention_layer(self, layer: Module, sites: AttentionSites, scope: Keywords) -> Heads:
        q, k = (self._norm(HeadNorm, getattr(layer, x, None)) for x in (sites.q_norm, sites.k_norm))
        if q is None or q is not k or sites.rope not in scope:
            raise StaysEager("q and k do not have the same RMS norm")
        return self._shared(Heads, q, scope[sites.rope], sites.transposed)

    def _gdn_layer(
        self, layer: Module, forward: FunctionType, sites: GdnSites, scope: Keywords
    ) -> GdnLayer:
        if scope.get("F", torch.nn.functional) is not torch.nn.functional:
            raise StaysEager("its F is not torch.nn.functional")
        if scope.get("torch", torch) is not torch:
            raise StaysEager("its torch is not the package")
        policy, called = self.policy, sites.convolutions
        helper, conv, update = None, None, None
        if missing := [name for name in called if not callable(scope.get(name))]:
            raise StaysEager(f"its {missing[0]} is not a function of its module")
        if CONV_HELPER in called:
            function = scope[CONV_HELPER]
            helper, names = self._shared(_conv_helper, function, scope, key=function)
            called += names
        if CONV in called:
            conv = self._shared(Conv, scope[CONV], policy, sites.any_layout)
        else:
            self._leave(forward, f"its convolution is not a call of {CONV}")
        if CONV_UPDATE in called:
            update = self._shared(ConvUpdate, scope[CONV_UPDATE], policy)
        gates = self._gates(layer, forward, sites)
        if (norm := self._norm(GatedNorm, getattr(layer, sites.norm, None))) is None:
            self._leave(
                forward, "its gated norm is not one of HF's, or is not called in a known way"
            )
        step = self._shared(Step, forward, policy) if sites.one_step and norm else None
        ops = GdnOps(helper, conv, update, gates, norm)
        key = (forward, conv, update, *gates.values(), norm)
        return self._shared(GdnLayer, ops, step, policy, key=key)

    def _gates(self, layer: Module, forward: FunctionType, sites: GdnSites) -> dict[float, Gates]:
        scales = (1.0, sites.beta_factor)
        if not sites.has_gates:
            self._leave(forward, "its gates are not made in a known way")
        elif isinstance(module := getattr(layer, sites.forget_gate, None), Module):
            try:
                gate = self._shared(ForgetGate, module, key=Prototype(module).key)
                return {
                    x: self._shared(ChannelGates, forward, self.policy, x, gate) for x in scales
                }
            except StaysEager as reason:
                self._leave(forward, f"its {sites.forget_gate} is not known, as {reason}")
        return {x: self._shared(Gates, forward, self.policy, x) for x in scales}
