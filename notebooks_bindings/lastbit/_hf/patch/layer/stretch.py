"""What a rewritten GDN layer calls, between its input projections and its output projection.

The gates and the copies of the key heads are not computed where the layer's code asks for them.
Records of them reach `Stretch.rule`, which makes both gates in one launch and copies no heads.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from lastbit._base.foreign import Foreign, Function

from ..gdn_operators import Form
from ..gdn_swap import GdnSwap
from .conv import Conv, ConvUpdate
from .gates import ChannelGates, Gates
from .modules import is_watched
from .norms import GatedNorm
from .op_swap import Tensors


class Decay(NamedTuple):
    a_log: Tensor
    a: Tensor
    dt_bias: Tensor


class Beta(NamedTuple):
    b: Tensor
    scale: float


class Repeated(NamedTuple):
    x: Tensor
    times: int


@dataclass
class GdnOps:
    """A GDN layer's swaps. Its rewritten code calls only those that it has."""

    conv: Conv | None
    update: ConvUpdate | None
    gates: dict[float, Gates]
    """By the factor on beta."""
    norm: GatedNorm | None


def _heads(x: Tensor | Repeated) -> Tensor:
    return x.x.repeat_interleave(x.times, dim=2) if isinstance(x, Repeated) else x


def grouped(q: Tensor | Repeated, k: Tensor | Repeated) -> tuple[Tensor, Tensor, int]:
    """q and k, and how many copies of each head the layer wants."""
    if isinstance(q, Repeated) and isinstance(k, Repeated) and q.times == k.times:
        return q.x, k.x, q.times
    return _heads(q), _heads(k), 1


class Stretch:
    """One call of the layer, op by op."""

    def __init__(self, ops: GdnOps) -> None:
        self.ops, self.relaid = ops, False

    def causal_conv1d_fn(self, *args: Foreign, **keywords: Foreign) -> Tensor:
        conv = self.ops.conv
        assert conv is not None
        if (tensors := conv.tensors_in(args, keywords)) is None:
            return conv.current(*args, **keywords)
        self.relaid = conv.relays(tensors[0])
        return conv.serve(*tensors)[0]

    def causal_conv1d_update(self, *args: Foreign, **keywords: Foreign) -> Tensor:
        update = self.ops.update
        assert update is not None
        if (tensors := update.tensors_in(args, keywords)) is None:
            return update.current(*args, **keywords)
        return self.updated(update, tensors)

    def updated(self, update: ConvUpdate, tensors: Tensors) -> Tensor:
        return update.update(tensors)

    def reshape(self, x: Tensor, *args: Foreign, **keywords: Foreign) -> Tensor:
        return x.reshape(*args, **keywords)

    def repeat(self, x: Tensor, times: int | Tensor) -> Repeated | Tensor:
        return Repeated(x, times) if isinstance(times, int) else x.repeat_interleave(times, dim=2)

    def decay(self, a_log: Tensor, a: Tensor, dt_bias: Tensor) -> Decay:
        return Decay(a_log, a, dt_bias)

    def forget_gate(self, module: Module, x: Tensor) -> Decay | Tensor:
        gates = self.ops.gates[1.0]
        if isinstance(gates, ChannelGates):
            prototype = gates.module.prototype
            is_known = type(module) is prototype.kind and prototype.describes(module)
            if is_known and not is_watched(module):
                return Decay(module.A_log, gates.module.project(module, x), module.dt_bias)
            gates.refuse("the module that makes g has hooks or was changed")
        return module(x)

    def beta(self, b: Tensor) -> Beta:
        return Beta(b, 1.0)

    def doubled(self, beta: Beta | Tensor) -> Beta | Tensor:
        return Beta(beta.b, 2.0) if isinstance(beta, Beta) else beta * 2.0

    def gates(self, g: Decay | Tensor, beta: Beta | Tensor) -> Tensors:
        if isinstance(g, Decay) and isinstance(beta, Beta):
            return self.ops.gates[beta.scale].apply(g.a, beta.b, g.a_log, g.dt_bias)
        if isinstance(g, Decay):
            self.ops.gates[1.0].refuse("beta is not made in a known way")
            g = self.ops.gates[1.0].decay(g.a, g.a_log, g.dt_bias)
        return g, self.ops.gates[beta.scale].beta(beta.b) if isinstance(beta, Beta) else beta

    def rule(
        self, function: Function, q: Foreign, k: Foreign, v: Tensor, /, **keywords: Foreign
    ) -> Foreign:
        keywords["g"], keywords["beta"] = self.gates(keywords["g"], keywords["beta"])
        q, k, times = grouped(q, k)
        form = Form(times, self.relaid)
        if isinstance(function, GdnSwap):
            return function.call_in(form, q, k, v, keywords)
        return function(*form.as_eager_has(q, k, v), **keywords)

    def store(self, method: Function, *args: Foreign, **keywords: Foreign) -> None:
        method(*args, **keywords)

    def norm(self, module: Module, x: Tensor, gate: Tensor) -> Tensor:
        return module(x, gate)
