"""A call of a GDN layer while a capture listens to its ops."""

from torch import Tensor
from torch.nn import Module, functional

from lastbit._base.foreign import Foreign, Function, Keywords

from .conv import Conv, ConvUpdate
from .operators import Tensors
from .reporting import report
from .stretch import Beta, Decay, GdnOps, Repeated, Stretch


class Watching(Stretch):
    """The ops run one by one. Each is reported with an axis for the tokens of this call."""

    def __init__(self, ops: GdnOps) -> None:
        super().__init__(ops)
        self.convolved: tuple[Conv, Tensors, Tensor] | None = None
        self.batch_and_tokens: tuple[int, ...] = ()

    def causal_conv1d_fn(self, *args: Foreign, **keywords: Foreign) -> Tensor:
        out, conv = super().causal_conv1d_fn(*args, **keywords), self.ops.conv
        assert conv is not None
        if tensors := _tensors_of(conv, args, keywords):
            self.convolved = conv, tensors, out
        return out

    def causal_conv1d_update(self, *args: Foreign, **keywords: Foreign) -> Tensor:
        update = self.ops.update
        assert update is not None
        if not (tensors := _tensors_of(update, args, keywords)):
            return super().causal_conv1d_update(*args, **keywords)
        x, state, weight, bias = tensors
        inputs = {"x": x, "weight": weight, "bias": bias, "state": state.clone()}
        out = super().causal_conv1d_update(*args, **keywords)
        report(update, tensors, inputs, {"out": out})
        return out

    def gates(self, g: Decay, beta: Beta) -> Tensors:
        self._note_sizes(beta.b)
        results = super().gates(g, beta)
        swap, tensors = self.ops.gates[beta.factor], (g.a, beta.b, g.a_log, g.dt_bias)
        inputs = swap.inputs(*tensors)._asdict()
        report(swap, tensors, inputs, {"g": results[0], "beta": results[1]})
        return results

    def rule(
        self,
        function: Function,
        q: Tensor | Repeated,
        k: Tensor | Repeated,
        v: Tensor,
        /,
        **keywords: Foreign,
    ) -> Foreign:
        self._note_sizes(v)
        return super().rule(function, q, k, v, **keywords)

    def _note_sizes(self, x: Tensor) -> None:
        """From the first tensor [B, T, ...], as a layer may call the rule on parts of it."""
        if not self.batch_and_tokens:
            self.batch_and_tokens = x.shape[:2]
            if self.convolved:
                self._report_prefill(*self.convolved, tokens=x.shape[1])

    def _report_prefill(self, conv: Conv, tensors: Tensors, out: Tensor, tokens: int) -> None:
        """A cache puts its last inputs before the call's own. They are the op's state."""
        x, weight, bias = tensors
        inputs = {"x": x[..., -tokens:], "weight": weight, "bias": bias}
        if x.shape[2] > tokens:
            width = weight.shape[1]
            inputs["state"] = functional.pad(x[..., :-tokens], (width, 0))[..., -width:]
        report(conv, tensors, inputs, {"out": out[..., -tokens:]})

    def norm(self, module: Module, x: Tensor, gate: Tensor) -> Tensor:
        out, norm = module(x, gate), self.ops.norm
        if norm is not None and norm.prototype.describes(module):
            shape = (*self.batch_and_tokens, -1, x.shape[-1])
            inputs = {"x": x.reshape(shape), "gate": gate.reshape(shape), "weight": module.weight}
            report(norm, (x, gate, module.weight), inputs, {"out": out.reshape(shape)})
        return out


def _tensors_of(swap: Conv | ConvUpdate, args: tuple[object, ...], keywords: Keywords) -> Tensors:
    given = swap.named(args, keywords)
    if reason := swap.strangeness(given):
        swap.record.warn_once(f"lastbit.capture leaves out {swap.title}: {reason}")
        return ()
    return [given.get(name) for name in swap.names]
