"""An attention layer's norms of q and k, fused with its RoPE."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from torch import Tensor
from torch.nn import Module

from lastbit import _core
from lastbit._base.eager import body_of
from lastbit._base.foreign import Function
from lastbit._ops.norm.operators import NormRopeInputs, NormRopeOptions, norm_rope_in_torch
from lastbit._torch.state import tracked

from ..rope_swap import RopeSwap
from ..swap import Record, note
from .norms import HeadNorm
from .op_swap import Launched, OpSwap
from .operators import Tensors
from .reporting import report


class _Unnormed(NamedTuple):
    """q or k, whose norm waits for the call of RoPE."""

    x: Tensor
    weight: Tensor


_Operand: TypeAlias = Tensor | _Unnormed


class Heads(OpSwap[NormRopeOptions]):
    """What a rewritten attention layer calls. As an op, its tensors are q and k before their
    norms, their weights, cos and sin."""

    op = "norm_rope"

    def __init__(self, norm: HeadNorm, rope: Function, transposed: bool) -> None:
        """Both norms have one swap. `rope` is what the layer calls, which a patch has swapped."""
        self.rope_swap = rope if isinstance(rope, RopeSwap) else None
        super().__init__(rope.body if isinstance(rope, RopeSwap) else body_of(rope), norm.policy)
        self.title = f"{norm.title} with {self.title}"
        self.head_norm, self.transposed = norm, transposed
        self.uncounted_rope = RopeSwap(self.body, Record())

    def norm(self, module: Module, x: Tensor) -> Tensor | _Unnormed:
        if self.head_norm.may_skip(module):
            unnormed = _Unnormed(x, module.weight)
            if self.policy.listeners or not self.refusal(unnormed):
                return unnormed
        else:
            note(self.token, "they are not fused, as a norm has hooks or was changed")
        return self._by_heads(module(x))

    def rope(
        self, function: Function, q: _Operand, k: _Operand, cos: Tensor, sin: Tensor
    ) -> Sequence[Tensor]:
        if not (isinstance(q, _Unnormed) and isinstance(k, _Unnormed)):
            return self._rotated(function, q, k, cos, sin)
        tensors = (q.x, k.x, q.weight, k.weight, cos, sin)
        # A capture wraps the function, and must see its call. And the tables' gradients are summed
        # over all layers, in an order that fusing would change.
        if function is self.rope_swap and not tracked((cos, sin)) and not self.refusal(tensors):
            results = self.serve(*tensors)
        else:
            results = self._rotated(function, q, k, cos, sin)
        if self.policy.listeners:
            inputs = self._inputs(*tensors)._asdict()
            report(self, tensors, inputs, dict(zip("qk", results, strict=True)))
        return results

    def _by_heads(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2) if self.transposed else x

    def _rotated(
        self, function: Function, q: _Operand, k: _Operand, cos: Tensor, sin: Tensor
    ) -> Sequence[Tensor]:
        """By one op after the other, which has the same bits."""
        q, k = [
            self._by_heads(self.head_norm.apply(*x)[0]) if isinstance(x, _Unnormed) else x
            for x in (q, k)
        ]
        results: Sequence[Tensor] = function(q, k, cos, sin)
        return results

    def unserved(self, reason: str, tensors: Tensors) -> Tensors:
        assert self.rope_swap is not None
        note(self.token, f"they are not fused, as {reason}")
        q, k, q_weight, k_weight, cos, sin = tensors
        pair = _Unnormed(q, q_weight), _Unnormed(k, k_weight)
        return self._rotated(self.rope_swap, *pair, cos, sin)

    def count(self) -> None:
        assert self.rope_swap is not None
        super().count()
        self.rope_swap.record.count(self.rope_swap.op)

    def _in_torch(self, rope: Function, tensors: Tensors) -> Tensors:
        q, k, q_weight, k_weight, cos, sin = tensors
        normed = [self.head_norm.eager(*x)[0] for x in ((q, q_weight), (k, k_weight))]
        results: Tensors = rope(*map(self._by_heads, normed), cos, sin)
        return results

    def eager(self, *tensors: Tensor) -> Tensors:
        return self._in_torch(self.body, tensors)

    def differentiated(self, *tensors: Tensor) -> Tensors:
        return self._in_torch(self.uncounted_rope, tensors)

    def axes(self, *tensors: Tensor) -> Sequence[str]:
        heads = "BT.." if self.transposed else "B.T."
        return heads, heads, "", "", "BT.", "BT."

    def choices(self) -> Iterable[NormRopeOptions]:
        return self.head_norm.choices()

    def _inputs(self, *tensors: Tensor) -> NormRopeInputs:
        q, k, q_weight, k_weight, cos, sin = tensors
        return NormRopeInputs(self._by_heads(q), self._by_heads(k), q_weight, k_weight, cos, sin, 1)

    def formula(self, options: NormRopeOptions, *tensors: Tensor) -> Tensors:
        return norm_rope_in_torch(self._inputs(*tensors), options)

    def kernel(self, options: NormRopeOptions, *tensors: Tensor) -> Launched:
        return _core.norm_rope(self._inputs(*tensors), options)
