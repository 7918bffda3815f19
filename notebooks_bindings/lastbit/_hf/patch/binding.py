"""Makes one model's layers find a swap where they would find HF's function.

HF's functions are module globals, which every model of a family shares, so they are left alone.
Instead a layer becomes an instance of a subclass whose methods have the same code, but look their
globals up in a private copy that holds the swaps. Nothing depends on which thread runs the layer,
and torch.compile, which guards on a layer's type, notices both the patch and its undoing.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from types import CellType, CodeType, FunctionType, MethodType
from typing import NamedTuple, Protocol, TypeAlias

from torch.nn import Module

from lastbit._base.foreign import Foreign, Keywords

from .gdn_swap import is_rule_or_kda
from .rope_swap import is_rope
from .swap import Record, Swap, title_of

Globals: TypeAlias = Keywords
Function: TypeAlias = Callable[..., object]

_MARK = "_patched_by_lastbit"


class Additions(NamedTuple):
    """What a layer gets besides the swaps of the functions that it calls."""

    code: CodeType | None
    """For its `forward`."""
    methods: Mapping[str, Function]


class Adder(Protocol):
    def additions(
        self, module: Module, forward: FunctionType | None, scope: Callable[[], Globals]
    ) -> Additions: ...

    def unreached(self, module: Module, method: Function, reason: str) -> bool: ...


def is_bound(layer: Module) -> bool:
    return bool(getattr(type(layer), _MARK, ()))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _body_of(member: object) -> FunctionType | None:
    body = inspect.unwrap(member) if isinstance(member, FunctionType) else None
    return body if isinstance(body, FunctionType) else None


def _rebound(function: object, scope: Globals, code: CodeType | None = None) -> FunctionType | None:
    """A copy of `function`, decorators included, whose body has `scope` for its globals, and
    `code` if that is given.

    None if a decorator does not simply hold the function that it wraps in its closure.
    """
    if not isinstance(function, FunctionType):
        return None
    closure = function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        new_inner = _rebound(inner, scope, code)
        holds = [cell == CellType(inner) for cell in closure or ()]
        if new_inner is None or closure is None or not any(holds):
            return None
        closure = tuple(
            CellType(new_inner) if held else cell for cell, held in zip(closure, holds, strict=True)
        )
        scope, code = function.__globals__, None
    # A code object of its own keeps what torch.compile caches for it apart from the original's.
    code = (code or function.__code__).replace()
    copy = FunctionType(code, scope, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    del vars(copy)["__wrapped__"]
    if inner is not None:
        vars(copy)["__wrapped__"] = new_inner
    return copy


class Binder:
    """Binds the layers of one model.

    `make_swap(name, function, current)` is called for each function of RoPE or of the rule. It gets
    HF's own function, and what the layer would call in its place. Without it they are not swapped.
    """

    def __init__(
        self,
        adder: Adder,
        record: Record,
        undo: ExitStack,
        make_swap: Callable[[str, Function, Function], Swap] | None = None,
    ) -> None:
        self.adder, self.record, self.undo, self.make_swap = adder, record, undo, make_swap
        self.rewritten: dict[tuple[type, CodeType], FunctionType | None] = {}
        self.scopes: dict[int, Globals] = {}
        self.swaps: dict[tuple[str, int, int], Swap] = {}
        self.methods: dict[type, dict[str, Function]] = {}
        self.subclasses: dict[tuple[object, ...], type] = {}

    def bind(self, layer: Module) -> bool:
        """Whether the layer had anything to swap."""
        base = type(layer)
        if base not in self.methods:
            self.methods[base] = dict(self._class_members(layer))
        members = {**self.methods[base], **dict(self._instance_members(layer))}
        members |= self._added_members(layer)
        if not members:
            return False
        self._rebind_held_methods(layer, members)
        key = (base, *map(id, members.values()))
        if key not in self.subclasses:
            self.subclasses[key] = self._subclass(base, members)
        _become(layer, self.subclasses[key])
        self.undo.callback(_unbind, layer, self.subclasses[key], base)
        return True

    def wanted(self, name: str) -> bool:
        return self.make_swap is not None and (is_rule_or_kda(name) or is_rope(name))

    def _swap(self, name: str, function: Function, current: Function) -> Swap:
        assert self.make_swap is not None
        key = (name, id(function), id(current))
        if key not in self.swaps:
            self.swaps[key] = self.make_swap(name, function, current)
            self.undo.callback(self.swaps[key].retire)
        return self.swaps[key]

    def _scope(self, shared: Globals) -> Globals:
        if id(shared) not in self.scopes:
            # With a __name__, torch.compile would read the globals from the module of that name.
            self.scopes[id(shared)] = {k: v for k, v in shared.items() if k != "__name__"}
        return self.scopes[id(shared)]

    def _prepare(self, body: FunctionType, callers: tuple[FunctionType, ...] = ()) -> bool:
        """Whether `body` reaches a wanted function. If so, its private scope leads to the swap."""
        shared, reaches = body.__globals__, False
        for name in sorted(shared.keys() & _names_in(body.__code__)):
            function = shared[name]
            helper = _body_of(function)
            new: Function | None = None
            if callable(function) and self.wanted(name):
                new = self._swap(name, function, function)
            elif helper and helper.__globals__ is shared and helper not in callers:
                leads = self._prepare(helper, (*callers, helper))
                new = _rebound(function, self._scope(shared)) if leads else None
            if new is not None:
                self._scope(shared)[name] = new
                reaches = True
        return reaches

    def _unreached(self, layer: Module, method: Function, reason: str) -> None:
        if not self.adder.unreached(layer, method, reason):
            self.record.note(title_of(method), reason)

    def _class_members(self, layer: Module) -> Iterator[tuple[str, Function]]:
        base = type(layer)
        for owner in base.__mro__:
            if owner.__module__.partition(".")[0] in ("torch", "builtins"):
                continue
            for name, method in vars(owner).items():
                body = _body_of(method)
                if body is None or name == "__init__" or not self._prepare(body):
                    continue
                if inspect.getattr_static(base, name) is not method:
                    self._unreached(layer, body, f"{base.__name__} overrides it")
                elif new := _rebound(method, self._scope(body.__globals__)):
                    yield name, new
                else:
                    self._unreached(layer, body, "one of its decorators cannot be copied")

    def _instance_members(self, layer: Module) -> Iterator[tuple[str, Function]]:
        """Methods that are wanted themselves, and the rules that older releases keep on a layer."""
        base = type(layer)
        for name in filter(self.wanted, vars(base)):
            if callable(method := getattr(layer, name)):
                yield name, self._swap(name, method, method)
        forward = _body_of(base.forward)
        for name, current in vars(layer).items():
            eager = forward.__globals__.get(f"torch_{name}") if forward else None
            if eager is not None and self.wanted(f"torch_{name}"):
                yield name, self._swap(f"torch_{name}", eager, current)

    def _added_members(self, layer: Module) -> dict[str, Function]:
        base = type(layer)
        method = inspect.getattr_static(base, "forward")
        body = _body_of(method)
        shared = body.__globals__ if body else {}
        code, methods = self.adder.additions(layer, body, lambda: self._scope(shared))
        if code is None:
            return dict(methods)
        if (base, code) not in self.rewritten:
            self.rewritten[base, code] = _rebound(method, self._scope(shared), code)
        forward = self.rewritten[base, code]
        return {"forward": forward} if forward else {}

    def _rebind_held_methods(self, layer: Module, members: dict[str, Function]) -> None:
        """Hooks such as accelerate's replace `forward` on a layer, and keep the old one there."""
        base, held = type(layer), vars(layer)
        for name, new in members.items():
            if not isinstance(new, FunctionType):
                continue
            old = MethodType(getattr(base, name), layer)
            keys = [key for key, x in held.items() if isinstance(x, MethodType) and x == old]
            for key in keys:
                held[key] = MethodType(new, layer)
            if name in held and not keys:
                self._unreached(layer, old, "something else has replaced it on the layer")
            self.undo.callback(_put_back, held, MethodType(new, layer), old)

    def _subclass(self, base: type, members: dict[str, Function]) -> type:
        def reduce_ex(layer: Module, protocol: int) -> tuple[object, ...]:
            """A copy or a pickle of the layer is not patched."""
            reduced: Foreign = object.__reduce_ex__(layer, 1)
            rebuild, (_, *arguments), *state = reduced
            return rebuild, (base, *arguments), *state

        # A property comes before the layer's own attribute of that name, which is left as it is.
        body: dict[str, object] = {
            k: _constant(x) if isinstance(x, Swap) else x for k, x in members.items()
        }
        mark = [True]
        self.undo.callback(mark.clear)
        body |= {_MARK: mark, "__reduce_ex__": reduce_ex}
        body |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
        return type(base.__name__, (base,), body)


def _constant(swap: Swap) -> property:
    return property(lambda _: swap)


def _put_back(held: dict[str, object], new: MethodType, old: MethodType) -> None:
    held.update({key: old for key, x in held.items() if isinstance(x, MethodType) and x == new})


def _become(layer: Module, new: type) -> None:
    layer.__class__ = new
    # torch.compile skips its guards on a module, the one on its type too, until a dict changes.
    vars(layer)[_MARK] = None
    del vars(layer)[_MARK]


def _unbind(layer: Module, subclass: type, base: type) -> None:
    """A class that was derived later, as by FSDP, has to stay; its swaps are retired."""
    _become(layer, base if type(layer) is subclass else type(layer))
