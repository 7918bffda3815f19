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
from .operators import Tensors


class Decay(NamedTuple):
    a_log: Tensor
    a: Tensor
    dt_bias: Tensor


class Beta(NamedTuple):
    b: Tensor
    factor: float


class Repeated(NamedTuple):
    x: Tensor
    times: int


@dataclass
class GdnOps:
    """A GDN layer's swaps. Its rewritten code calls only those that it has."""

    conv_helper: Function | None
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
        # Each gate is a record until it is made.
        self.g: Decay | Tensor | None = None
        self.b: Beta | Tensor | None = None

    def causal_conv1d_forward(self, *args: Foreign, **keywords: Foreign) -> Tensor:
        assert self.ops.conv_helper is not None
        return self.ops.conv_helper(self, *args, **keywords)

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
        self.g = Decay(a_log, a, dt_bias)
        return self.g

    def forget_gate(self, module: Module, x: Tensor) -> Decay | Tensor:
        gates = self.ops.gates[1.0]
        if isinstance(gates, ChannelGates):
            prototype = gates.module.prototype
            is_known = type(module) is prototype.kind and prototype.describes(module)
            if not is_known or is_watched(module):
                gates.refuse("the module that makes g has hooks or was changed")
            elif not gates.policy.listeners and (reason := gates.refusal((x, module.A_log))):
                gates.refuse(reason)
            else:
                return self.decay(module.A_log, gates.module.project(module, x), module.dt_bias)
        self.g = module(x)
        return self.g

    def beta(self, b: Tensor) -> Beta:
        self.b = Beta(b, 1.0)
        return self.b

    def doubled(self, beta: Beta | Tensor) -> Beta | Tensor:
        if not (isinstance(beta, Beta) and isinstance(self.b, Beta)):
            return self.read(beta) * 2.0
        self.b = Beta(beta.b, 2.0)
        return self.b

    def gates(self, g: Decay, beta: Beta) -> Tensors:
        return self.ops.gates[beta.factor].apply(g.a, beta.b, g.a_log, g.dt_bias)

    def read(self, x: Foreign) -> Foreign:
        """The true value of anything that the layer's code holds."""
        return self._gate(x)

    def _gate(self, x: Foreign) -> Foreign:
        if not isinstance(x, (Decay, Beta)):
            return x
        waiting = self.g if isinstance(x, Decay) else self.b
        if isinstance(self.g, Decay) and isinstance(self.b, Beta):
            self.g, self.b = self.gates(self.g, self.b)
        elif isinstance(waiting, Decay):
            self.ops.gates[1.0].refuse("g is needed without beta")
            self.g = self.ops.gates[1.0].decay(waiting.a, waiting.a_log, waiting.dt_bias)
        elif isinstance(waiting, Beta):
            if self.g is None:  # otherwise the reason for g holds for both
                self.ops.gates[1.0].refuse("beta is needed without g")
            self.b = self.ops.gates[waiting.factor].beta(waiting.b)
        return self.g if isinstance(x, Decay) else self.b

    def rule(
        self,
        function: Function,
        q: Tensor | Repeated,
        k: Tensor | Repeated,
        v: Tensor,
        /,
        **keywords: Foreign,
    ) -> Foreign:
        keywords["g"], keywords["beta"] = self._gate(keywords["g"]), self._gate(keywords["beta"])
        q, k, times = grouped(q, k)
        form = Form(times, self.relaid)
        if isinstance(function, GdnSwap):
            return function.call_in(form, q, k, v, keywords)
        return function(*form.as_eager_has(q, k, v), **keywords)

    def store(self, method: Function, *args: Foreign, **keywords: Foreign) -> None:
        method(*args, **keywords)

    def norm(self, module: Module, x: Tensor, gate: Tensor) -> Tensor:
        return module(x, gate)
