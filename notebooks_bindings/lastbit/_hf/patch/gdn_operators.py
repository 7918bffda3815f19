"""A call of HF's gated delta rule as an autograd node, and as operators for torch.compile.

Whether a kernel can serve a call depends on sizes that a graph may not know. So these only hand the
call to its swap, which decides when they run. In a graph, results and gradients are row-major.
"""

from typing import NamedTuple, Protocol

from lastbit._base.arrays import Tensor, empty_like
from lastbit._ops.gdn.backward import Gradients
from lastbit._ops.gdn.call import results_like
from lastbit._ops.gdn.records import GdnInputs
from lastbit._torch import library
from lastbit._torch.operator import Derivative, Operator

from .swap import SWAPS

ARRAYS = ("query", "key", "value", "g", "beta", "initial_state")
Results = tuple[Tensor, Tensor | None]


class Form(NamedTuple):
    """How q, k and v differ from those that the layer's own code would give the rule."""

    repeats: int = 1
    """That code makes this many copies of each head of q and k."""
    relaid: bool = False
    """Its convolution leaves their tokens adjacent in memory."""

    def as_eager_has(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        if self.relaid:
            q, k, v = [x.movedim(1, -1).contiguous().movedim(-1, 1) for x in (q, k, v)]
        if self.repeats > 1:
            q, k = [x.repeat_interleave(self.repeats, dim=2) for x in (q, k)]
        return [q, k, v]


class Call(NamedTuple):
    """HF's arguments, under HF's names, and then the fields of a `Form`."""

    query: Tensor
    key: Tensor
    value: Tensor
    g: Tensor
    beta: Tensor
    initial_state: Tensor | None = None
    output_final_state: bool = False
    use_qk_l2norm_in_kernel: bool = False
    chunk_size: int = 64
    repeats: int = 1
    relaid: bool = False

    def inputs(self) -> GdnInputs:
        return GdnInputs(self.query, self.key, self.value, self.g, self.beta, self.initial_state)


class Upstream(NamedTuple):
    grad_out: Tensor | None
    grad_final_state: Tensor | None


class Server(Protocol):
    def kernel(self, call: Call) -> Results: ...
    def gradients(self, call: Call, upstream: Upstream) -> Gradients: ...


def _run_node(call: Call, swap: Server) -> Results:
    return swap.kernel(call)


def _run(call: Call, token: str) -> Results:
    out, state = SWAPS[token].serve(call)
    return out.contiguous(), None if state is None else state.contiguous()


def _run_back(call: Call, upstream: Upstream, token: str) -> Gradients:
    found = SWAPS[token].gradients(call, upstream)
    q, k, v, g, beta, state = (x if x is None else x.contiguous() for x in found)
    return q, k, v, g, beta, state


def _shapes_back(call: Call, *_: object) -> tuple[Tensor | None, ...]:
    arrays = [getattr(call, name) for name in ARRAYS]
    return tuple(x if x is None else empty_like(x, None, x.shape) for x in arrays)


def _backward(
    grads: tuple[Tensor | None, ...], call: Call, swap: Server | str
) -> dict[str, Tensor | None]:
    grad_out, grad_state = grads
    upstream = Upstream(grad_out, grad_state if call.output_final_state else None)
    if isinstance(swap, str):
        found = library.call(_RULE_BACK, call, upstream, swap)
    else:
        found = swap.gradients(call, upstream)
    return {x: y for x, y in zip(ARRAYS, found, strict=True) if getattr(call, x) is not None}


_DERIVATIVE = Derivative((ARRAYS, ARRAYS[1:]), ARRAYS, _backward)
# The node holds its swap, so a backward pass may come after the patch is undone.
NODE = Operator("gated_delta_rule", _run_node, None, derivative=_DERIVATIVE)
RULE = Operator(
    "patched_gated_delta_rule",
    _run,
    lambda call, _: results_like(call.inputs(), call.output_final_state),
    derivative=_DERIVATIVE,
)
_RULE_BACK = Operator("patched_gated_delta_rule_backward", _run_back, _shapes_back)
