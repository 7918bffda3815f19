"""Stands in for one of HF's RoPE functions."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from lastbit._base.foreign import Foreign, Keywords

from . import discovery, forms, rotation, swap
from .rotation import Plan
from .sketch import Outline, Sketch, sketch_of
from .swap import SWAPS, Record, StaysEager, Swap, autocast_dtype, note

_NAME = re.compile(r"(^|_)apply_rotary")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.complex64, torch.int32, torch.int64)
_MOST_SHAPES = 1024
_UNKNOWN_FORM = "its arguments are not those of a known form"


def is_rope(name: str) -> bool:
    return _NAME.search(name) is not None


def _require_covered(outlines: list[Outline]) -> None:
    if not forms.fitting({forms.ROLES.get(outline.name) for outline in outlines}):
        raise StaysEager(_UNKNOWN_FORM)
    for outline in outlines:
        if outline.dtype not in _DTYPES:
            raise StaysEager(f"{outline.name} is of {outline.dtype}")
        if outline.device != outlines[0].device:
            raise StaysEager("its arguments are on several devices")
        if outline.requires_grad and forms.ROLES[outline.name] not in forms.ROTATED:
            raise StaysEager("its tables need a gradient")


def _others(given: dict[str, object]) -> dict[str, object]:
    return {name: x for name, x in given.items() if not isinstance(x, Tensor)}


def _refusal(tensors: dict[str, Tensor], others: dict[str, object]) -> str:
    if not tensors or not all(x is None or isinstance(x, (int, str)) for x in others.values()):
        return _UNKNOWN_FORM
    if any(x.is_complex() and x.is_cpu for x in tensors.values()):
        return "on a CPU, torch's complex product rounds otherwise where a vector loop ends"
    return swap.tensor_obstacle(tensors.values())


def _exact_key(given: Keywords) -> tuple[object, ...]:
    """All that a plan depends on. It is quicker to make than a sketch, but has the sizes too."""
    key: list[object] = [torch.is_grad_enabled(), *given]
    for kind in ("cpu", "cuda"):
        key.append(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind))
    for x in given.values():
        if type(x) is Tensor or type(x) is torch.nn.Parameter:
            key += x.shape, x.stride(), x.dtype, x.device, x.requires_grad
        else:
            key.append(x if isinstance(x, (int, str)) else type(x))
    return tuple(key)


class RopeSwap(Swap):
    op = "rope"

    def __init__(self, function: Callable[..., object], record: Record) -> None:
        super().__init__(function, function, record)
        self.by_shape: dict[tuple[object, ...], tuple[Plan, forms.Rotate]] = {}

    def call(self, given: dict[str, object]) -> object:
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        if reason := self.failure or swap.mode_obstacle():
            note(self.token, reason)
        elif not torch.compiler.is_compiling():
            try:
                key = _exact_key(given)
                plan, rotate = self.by_shape.get(key) or self._learn(key, given, tensors)
                return plan.apply(tensors, rotate)
            except StaysEager as refusal:
                note(self.token, str(refusal))
        elif reason := _refusal(tensors, others := _others(given)):
            note(self.token, reason)
        else:
            autocast = autocast_dtype(next(iter(tensors.values())))
            if found := _traced_plan(self.token, sketch_of(tensors, others), autocast):
                fields, text = found
                plan = Plan(*fields)
                rotate = rotation.through_torch(text, plan.unsqueeze_dim, self.token)
                return plan.apply(tensors, rotate)
        return self.body(**given)

    def _learn(
        self, key: tuple[object, ...], given: dict[str, object], tensors: dict[str, Tensor]
    ) -> tuple[Plan, forms.Rotate]:
        if reason := _refusal(tensors, others := _others(given)):
            raise StaysEager(reason)
        autocast = autocast_dtype(next(iter(tensors.values())))
        plan = self.plan_for(sketch_of(tensors, others), autocast)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values()):
            rotate = rotation.through_torch(plan.text(), plan.unsqueeze_dim, self.token)
        else:
            rotate = rotation.directly(plan, self.token)
        if len(self.by_shape) >= _MOST_SHAPES:
            self.by_shape.clear()
        self.by_shape[key] = plan, rotate
        return plan, rotate

    def plan_for(self, sketch: Sketch, autocast: torch.dtype | None) -> Plan:
        outlines = [Outline(*fields) for fields in sketch[0]]

        def self_test() -> Plan:
            _require_covered(outlines)
            probes = discovery.probes_of(self.body, sketch)
            plan = discovery.search(probes)
            self.launch(discovery.confirm, plan, probes, count=False)
            return plan

        return self.tested((sketch, autocast), self_test, outlines[0].device, autocast)


@swap.while_tracing
def _traced_plan(token: str, sketch: Sketch, autocast: torch.dtype | None) -> tuple[Foreign, ...]:
    """The plan's fields and its text, or nothing."""
    try:
        plan = SWAPS[token].plan_for(sketch, autocast)
    except StaysEager as refusal:
        note(token, str(refusal))
        return ()
    return plan.literals(), plan.text()
