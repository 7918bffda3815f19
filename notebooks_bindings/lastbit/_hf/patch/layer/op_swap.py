"""What the swaps of the layer's ops share: the proof, the launch and the gradients.

A kind of call is proven in two steps, on seeded inputs. The model's own code must have the bits of
lastbit's formula for the op, in torch, under some choice of options. That says which op it is, on
any device. Then, where no bit may change, the kernel must have those bits too.

The backward pass runs the model's own code again, so the gradients are eager's by construction.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeAlias, TypeVar

import torch

from lastbit._base.arrays import Tensor
from lastbit._base.foreign import Keywords
from lastbit._base.profiles import DEFAULT_PROFILE
from lastbit._torch import autograd, library
from lastbit._torch.state import tracked

from ..gdn_chosen import INVARIANT
from ..sketch import Order, laid_out, order_of
from ..swap import (
    Record,
    StaysEager,
    Swap,
    autocast_dtype,
    mode_obstacle,
    note,
    tensor_obstacle,
)
from .operators import NODE, OP, Slots, Tensors, no_autocast
from .seeded import same_bits, seeded_like, small_shape

Listener: TypeAlias = Callable[[str, Keywords, Keywords, dict[str, Tensor]], None]
"""Takes an op's name, its inputs, its options and its results."""
Launched: TypeAlias = tuple[Tensor | str, ...]
"""A kernel's results, and then why the call is outside the envelope, if it is."""
Options = TypeVar("Options")

LAYER_OPS = ("causal_conv1d", "gdn_gates", "gated_rms_norm", "norm_rope", "gdn_decode_step")
_MOST_SHAPES = 1024


@dataclass(eq=False)
class Policy:
    """Where one patch serves the layer's ops, and in which arithmetic."""

    devices: tuple[str, ...]
    profile: str = DEFAULT_PROFILE
    record: Record = field(default_factory=lambda: Record(dict.fromkeys(LAYER_OPS, 0)))
    listeners: list[Listener] = field(default_factory=list)

    @property
    def strict(self) -> bool:
        """The arithmetic is not the model's own, so no call may stay eager."""
        return self.profile == INVARIANT


@dataclass(frozen=True)
class Proof(Generic[Options]):
    options: Options
    orders: tuple[Order, ...]
    """How eager's results lie in memory."""


def layout_key(tensors: Tensors) -> tuple[object, ...]:
    return tuple([x if x is None else (x.shape, x.stride(), x.dtype, x.device) for x in tensors])


def _in_order(y: Tensor, order: Order) -> Tensor:
    """Even the stride of an axis of size 1 counts, as libraries may pick a kernel by it."""
    strides, size = [0] * y.ndim, 1
    for axis in reversed(order):
        strides[axis], size = size, size * y.shape[axis]
    if y.stride() == tuple(strides):
        return y
    if y.permute(order).is_contiguous():
        return y.as_strided_(y.shape, strides)
    return laid_out(y, order, y.device)


class OpSwap(Swap, Generic[Options]):
    """Stands in for one of a layer's ops. Each method of the first group takes the op's tensors,
    parameters included, and changes none of them."""

    def __init__(self, function: Callable[..., object], policy: Policy) -> None:
        super().__init__(function, function, policy.record)
        self.policy = policy
        self.by_shape: dict[tuple[object, ...], Proof[Options]] = {}

    def eager(self, *tensors: Tensor) -> Tensors:
        """By the model's own code."""
        raise NotImplementedError

    def axes(self, *tensors: Tensor) -> Sequence[str]:
        """As `seeded_like` takes them."""
        raise NotImplementedError

    def choices(self) -> Iterable[Options]:
        """The options that the op may have."""
        raise NotImplementedError

    def formula(self, options: Options, *tensors: Tensor) -> Tensors:
        """The kernel's arithmetic, in torch's operators."""
        raise NotImplementedError

    def kernel(self, options: Options, *tensors: Tensor) -> Launched:
        raise NotImplementedError

    def unserved(self, reason: str, tensors: Tensors) -> Tensors:
        self.refuse(reason)
        return self.eager(*tensors)

    def differentiated(self, *tensors: Tensor) -> Tensors:
        """What the backward pass runs again."""
        return self.eager(*tensors)

    def arranged(self, results: Tensors, orders: Sequence[Order]) -> Tensors:
        """With eager's strides, since torch picks the order of later sums from them."""
        return [_in_order(y, order) for y, order in zip(results, orders, strict=True)]

    def in_graph(self, results: Tensors, tensors: Tensors) -> Tensors:
        """In a compiled graph, served and eager results must have one layout."""
        return results

    def refuse(self, reason: str) -> None:
        if self.retired:
            return
        if self.policy.strict:
            raise NotImplementedError(f"lastbit.patch cannot serve {self.title}: {reason}")
        note(self.token, reason)

    def refusal(self, tensors: Tensors) -> str:
        """What can be told while torch.compile traces. Whether a gradient is wanted plays no part,
        so that training has the arithmetic of inference."""
        if self.retired:
            return "the patch is undone"
        given = [x for x in tensors if x is not None]
        if reason := self.failure or mode_obstacle() or tensor_obstacle(given):
            return reason
        if ("cuda" if given[0].is_cuda else "cpu") not in self.policy.devices:
            return "on a CPU eager has other bits than on a GPU"
        if not self.policy.strict and autocast_dtype(given[0]) is not None:
            return "autocast changes eager's arithmetic"
        return ""

    def apply(self, *tensors: Tensor | None) -> Tensors:
        if reason := self.refusal(tensors):
            return self.unserved(reason, tensors)
        return self.serve(*tensors)

    def serve(self, *tensors: Tensor | None) -> Tensors:
        """For a call that has no `refusal`. In a graph, a missing second result is empty."""
        if torch.compiler.is_compiling():
            results: Tensors = library.call(OP, Slots(*tensors), len(tensors), self.token)
            return results
        try:
            self.proof(tensors)
            if tracked(tensors):
                results = autograd.call(NODE, Slots(*tensors), len(tensors), self)
                return [y for y in results if y is not None]
            return self.run(tensors)
        except StaysEager as refusal:
            return self.unserved(str(refusal), tensors)

    def run(self, tensors: Tensors) -> Tensors:
        proof = self.proof(tensors)
        results = self.arranged(self._launch(proof.options, tensors), proof.orders)
        self.count()
        return results

    def count(self) -> None:
        self.record.count(self.op)

    def _launch(self, options: Options, tensors: Tensors) -> Tensors:
        try:
            *results, gap = self.launch(self.kernel, options, *tensors, count=False)
        except (TypeError, ValueError) as error:
            raise StaysEager(f"the kernel refuses it: {error}") from error
        if gap and not self.policy.strict:
            raise StaysEager(f"it is outside the envelope: {gap}")
        return results

    def proof(self, tensors: Tensors) -> Proof[Options]:
        """That the kernel may serve this call, or StaysEager."""
        key = layout_key(tensors)
        if (found := self.by_shape.get(key)) is None:
            found = self._tested(tensors, with_kernel=True)
            if len(self.by_shape) >= _MOST_SHAPES:
                self.by_shape.clear()
            self.by_shape[key] = found
        return found

    def options(self, tensors: Tensors) -> Options:
        """Those that make lastbit's op the model's, whether or not it may be served."""
        return self._tested(tensors, with_kernel=False).options

    def _tested(self, tensors: Tensors, with_kernel: bool) -> Proof[Options]:
        axes, device = self.axes(*tensors), tensors[0].device
        kind = [
            x if x is None else (x.dtype, x.device, order_of(x), small_shape(x, letters, True))
            for x, letters in zip(tensors, axes, strict=True)
        ]

        def self_test() -> Proof[Options]:
            calls = seeded_like(tensors, axes, True)[:1] + seeded_like(tensors, axes, False)
            proof, expected = self._identify(calls)
            if with_kernel:
                actual = [self._launch(proof.options, call) for call in calls]
                keeps_bits = device.type == "cuda" and not self.policy.strict
                if keeps_bits and not all(map(same_bits, actual, expected)):
                    raise StaysEager("the kernel's bits differ from eager's in the self-test")
            return proof

        return self.tested((with_kernel, *kind), self_test, device, None)

    def _identify(self, calls: list[Tensors]) -> tuple[Proof[Options], list[Tensors]]:
        try:
            expected = [self.eager(*call) for call in calls]
            orders = tuple(map(order_of, expected[0]))
            for options in self.choices():
                pairs = zip(calls, expected, strict=True)
                if all(same_bits(self.formula(options, *call), wanted) for call, wanted in pairs):
                    return Proof(options, orders), expected
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # of the model's code, which may raise anything
            raise StaysEager(f"it cannot be tested on small inputs: {error}") from error
        raise StaysEager(f"its arithmetic is none that lastbit's {self.op} has")

    def gradients(self, tensors: Tensors, upstream: Tensors) -> list[Tensor | None]:
        leaves = [x if x is None else x.detach().requires_grad_(x.requires_grad) for x in tensors]
        with torch.enable_grad(), no_autocast(tensors[0]):
            pairs = zip(self.differentiated(*leaves), upstream, strict=False)
        used = [(y, grad) for y, grad in pairs if grad is not None and y.requires_grad]
        wanted = [x for x in leaves if x is not None and x.requires_grad]
        if not used:
            return [None] * len(tensors)
        results, grads = zip(*used, strict=True)
        found = iter(torch.autograd.grad(results, wanted, grads, allow_unused=True))
        return [next(found) if x is not None and x.requires_grad else None for x in leaves]
