"""A token's step through a GDN layer in one launch, though the layer's code asks for four ops.

The convolution's update and the rule return empty tensors, and the work is done when the norm is
called. Until then the layer's code only takes views of them. If it reads one, or if anything is not
as the kernel needs it, the ops run one by one after all, and fill those tensors.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from lastbit import _core
from lastbit._base.foreign import Foreign, Function, Keywords
from lastbit._ops.gates.call import GateInputs, GateOptions
from lastbit._ops.gdn.records import GdnInputs, GdnOptions
from lastbit._ops.norm.operators import GatedNormInputs, GatedNormOptions
from lastbit._ops.step.call import RuleOptions, StepInputs
from lastbit._torch.state import mark_written

from ..gdn_operators import Call
from ..gdn_swap import GdnSwap
from ..swap import StaysEager, Swap, note, title_of
from .conv import ConvUpdate
from .gates import Gates
from .op_swap import Policy, layout_key
from .operators import Tensors
from .seeded import same_bits, seeded_like
from .stretch import Beta, Decay, GdnOps, Repeated, Stretch, grouped

_RULE = RuleOptions(None, "kv", "float32", -1)
_BATCHED = ("B",) * 6 + ("",) * 6
"""The axes of `StepInputs`, for a self-test."""
_Options = tuple[GateOptions, GatedNormOptions]
_Heads: TypeAlias = Tensor | Repeated


class _RuleCall(NamedTuple):
    swap: GdnSwap
    heads: tuple[_Heads, _Heads, Tensor]
    """q, k and v, as the layer passed them."""
    keywords: Keywords
    out: Tensor
    final_state: Tensor


class _CopyWatch(TorchFunctionMode):  # type: ignore[misc]
    """For each use of `target`, notes whether it is `target.copy_(source)`."""

    def __init__(self, target: object, source: Tensor) -> None:
        super().__init__()
        self.target, self.source = target, source
        self.uses: list[bool] = []

    def __torch_function__(
        self, function: Function, _: object, args: Sequence[object] = (), keywords: Foreign = None
    ) -> Foreign:
        if any(x is self.target for x in args) and self.target is not None:
            self.uses.append(function is Tensor.copy_ and args[-1] is self.source)
        return function(*args, **keywords or {})


class Step(Swap):
    op = "gdn_decode_step"

    def __init__(self, forward: Function, policy: Policy) -> None:
        super().__init__(forward, forward, policy.record)
        self.title, self.policy = f"the decode step in {title_of(forward)}", policy
        self.overwritten = WeakTensorKeyDictionary()
        """The states that their cache was seen to overwrite with the next. Only these are updated
        in place, so the first step of a generation takes four launches."""
        self.by_shape: dict[tuple[object, ...], _Options] = {}

    def kernel(self, inputs: StepInputs, options: _Options) -> Tensor:
        return _core.gdn_decode_step(inputs, *options, _RULE)[0]

    def test(self, like: StepInputs, options: _Options, update: ConvUpdate) -> None:
        """Holds the kernel to the four kernels that it stands for."""
        gate_options, norm_options = options

        def self_test() -> None:
            for tensors in seeded_like(like, _BATCHED, False)[:2]:
                x = StepInputs(*tensors)
                conv = (x.x[..., None], x.conv_state, x.conv_weight, x.conv_bias)
                mixed: Tensor
                mixed, conv_state, _ = update.kernel(None, *conv)
                values = x.z[0].numel()
                keys = (x.x.shape[1] - values) // 2
                q, k, v = mixed[:, None, :, 0].split([keys, keys, values], 2)
                q, k = (y.unflatten(2, (-1, x.state.shape[2])) for y in (q, k))
                g, beta, _ = _core.gdn_gates(GateInputs(x.a, x.b, x.A_log, x.dt_bias), gate_options)
                rule = GdnInputs(q, k, v.view_as(x.z[:, None]), g[:, None], beta[:, None], x.state)
                flags = GdnOptions(True, None, profile=norm_options.profile)
                out, state, _ = _core.recurrent_gated_delta_rule(rule, flags, True, False)
                norm = GatedNormInputs(out[:, 0], x.z, x.norm_weight)
                expected = (_core.gated_rms_norm(norm, norm_options)[0], conv_state, state)
                try:
                    actual = self.launch(self.kernel, x, options, count=False)
                except (TypeError, ValueError) as error:
                    raise StaysEager(f"the kernel refuses it: {error}") from error
                if not same_bits((actual, x.conv_state, x.state), expected):
                    raise StaysEager("its bits differ from the four ops' in the self-test")

        given: Tensors = like
        kind = [x if x is None else (x.shape[1:], x.dtype, x.device) for x in given]
        self.tested((*options, *kind), self_test, given[0].device, None)


def _are_parts(q: object, k: object, v: Tensor, whole: Tensor) -> bool:
    """Whether q, k and v, each [B, 1, H, D], view the channels of `whole` [B, C, 1] in turn."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and q.shape == k.shape):
        return False
    (batch, channels, _), start = whole.shape, 0
    for x in (q, k, v):
        if x.ndim != 4 or x.data_ptr() != whole.data_ptr() + start * whole.element_size():
            return False
        heads, size = x.shape[2:]
        wanted = zip((batch, 1, heads, size), (channels, 0, size, 1), strict=True)
        for axis, (length, stride) in enumerate(wanted):
            if x.shape[axis] != length or (length > 1 and x.stride(axis) != stride):
                return False
        start += heads * size
    return bool(start == channels)


class Stepping(Stretch):
    """One call of the layer, in which a decode step waits for the norm."""

    def __init__(self, ops: GdnOps, step: Step) -> None:
        super().__init__(ops)
        self.step = step
        self.conv: Tensors = ()
        """The tensors of the update that is waiting."""
        self.mixed: Tensor | None = None
        self.state: Tensor | None = None
        self.call: _RuleCall | None = None
        self.waiting_store: Callable[[Tensor], object] | None = None

    def updated(self, update: ConvUpdate, tensors: Tensors) -> Tensor:
        self._catch_up()
        x = tensors[0]
        if x.ndim != 3 or x.shape[2] != 1:
            return update.update(tensors)
        self.conv, self.mixed = tensors, x.new_empty(x.shape)
        return self.mixed

    def reshape(self, x: Tensor, *args: Foreign, **keywords: Foreign) -> Tensor:
        if self.conv and not keywords:
            try:
                return x.view(*args)
            except RuntimeError:  # it would be a copy, of values that are not there yet
                pass
        self._catch_up()
        return x.reshape(*args, **keywords)

    def read(self, x: Foreign) -> Foreign:
        if not isinstance(x, Decay | Beta):
            self._catch_up()
        return super().read(x)

    def rule(
        self, function: Function, q: _Heads, k: _Heads, v: Tensor, /, **keywords: Foreign
    ) -> Foreign:
        self.state = keywords.get("initial_state")
        is_next = bool(self.conv) and self.call is None
        if (
            is_next
            and isinstance(function, GdnSwap)
            and self._can_wait(function, q, k, v, keywords)
        ):
            results = v.new_empty(v.shape), torch.empty_like(self.state)
            self.call = _RuleCall(function, (q, k, v), keywords, *results)
            return results
        self._catch_up()
        return super().rule(function, q, k, v, **keywords)

    def _can_wait(self, swap: GdnSwap, q: _Heads, k: _Heads, v: Tensor, keywords: Keywords) -> bool:
        if not (isinstance(keywords["g"], Decay) and isinstance(keywords["beta"], Beta)):
            return False
        if not swap.has_step(self.step.policy.profile, keywords):
            return False
        if self.state not in self.step.overwritten:
            return False
        if isinstance(q, Repeated) and isinstance(k, Repeated) and q.times == k.times:
            q, k = q.x, k.x
        return _are_parts(q, k, v, self.mixed)

    def store(self, method: Function, state: Foreign, *args: Foreign, **keywords: Foreign) -> None:
        if self.call is not None and state is self.call.final_state and not self.waiting_store:
            self.waiting_store = lambda state: method(state, *args, **keywords)
            return
        self._catch_up()
        with _CopyWatch(self.state, state) as watch:
            method(state, *args, **keywords)
        if watch.uses == [True]:
            self.step.overwritten[self.state] = True

    def norm(self, module: Module, x: Tensor, gate: Tensor) -> Tensor:
        if self.call is not None and self.waiting_store:
            try:
                return self._in_one_launch(self.call, module, x, gate)
            except StaysEager as refusal:
                note(self.step.token, f"it takes four launches, as {refusal}")
        self._catch_up()
        return module(x, gate)

    def _in_one_launch(self, call: _RuleCall, module: Module, x: Tensor, gate: Tensor) -> Tensor:
        norm, step, out = self.ops.norm, self.step, call.out
        assert norm is not None
        if not norm.may_skip(module):
            raise StaysEager("the norm has hooks or was changed")
        whole = x.data_ptr() == out.data_ptr() and x.numel() == out.numel() and x.is_contiguous()
        if not whole or x.shape[-1] != out.shape[-1] or gate.shape != x.shape:
            raise StaysEager("the norm does not take the rule's output head by head")
        g, beta, state = (call.keywords[name] for name in ("g", "beta", "initial_state"))
        gates = self.ops.gates[beta.factor]
        of_gates, of_norm = (g.a, beta.b, g.a_log, g.dt_bias), (x, gate, module.weight)
        tensors = (*self.conv, *of_gates, *of_norm, state)
        if reason := step.failure or norm.refusal(tensors):
            raise StaysEager(reason)
        key = (gates, out.shape, *layout_key(tensors))
        if key not in step.by_shape:
            assert self.ops.update is not None
            self.ops.update.proof(self.conv)
            options = gates.proof(of_gates).options, norm.proof(of_norm).options
            self._require_the_rule(call, gates, of_gates)
            step.test(self._inputs(call, gates, of_gates, of_norm), options, self.ops.update)
            step.by_shape[key] = options
        inputs = self._inputs(call, gates, of_gates, of_norm)
        result = step.launch(step.kernel, inputs, step.by_shape[key])
        mark_written(inputs.conv_state, state)
        call.swap.record.count(call.swap.op)
        self._finish(state)
        return result.view(x.shape)

    def _require_the_rule(self, call: _RuleCall, gates: Gates, of_gates: Tensors) -> None:
        """That it would be served if it were called by itself."""
        query, key, v = call.heads
        q, k, times = grouped(query, key)
        a, b, _, _ = gates.inputs(*of_gates)
        g, beta = a.new_empty(a.shape, dtype=torch.float32), b.new_empty(b.shape)
        state = call.keywords["initial_state"]
        call.swap.require_parity(Call(q, k, v, g, beta, state, True, True, repeats=times))

    def _inputs(
        self, call: _RuleCall, gates: Gates, of_gates: Tensors, of_norm: Tensors
    ) -> StepInputs:
        x, conv_state, conv_weight, conv_bias = self.conv
        a, b, a_log, dt_bias = gates.inputs(*of_gates)
        _, z, norm_weight = of_norm
        return StepInputs(
            x=x.squeeze(2),
            a=a.squeeze(1),
            b=b.squeeze(1),
            z=z.reshape(len(x), -1, z.shape[-1]),
            conv_state=conv_state,
            state=call.keywords["initial_state"],
            conv_weight=conv_weight,
            A_log=a_log,
            dt_bias=dt_bias,
            norm_weight=norm_weight,
            conv_bias=conv_bias,
            state_indices=None,
        )

    def _catch_up(self) -> None:
        """Runs the ops that are waiting, one by one."""
        if not self.conv:
            return
        assert self.mixed is not None
        assert self.ops.update is not None
        self.mixed.copy_(self.ops.update.update(self.conv))
        self.conv = ()
        if (call := self.call) is not None:
            out, state = super().rule(call.swap, *call.heads, **call.keywords)
            call.out.copy_(out)
            self._finish(call.final_state.copy_(state))

    def _finish(self, final_state: Tensor) -> None:
        store, self.waiting_store, self.conv, self.call = self.waiting_store, None, (), None
        if store:
            store(final_state)
