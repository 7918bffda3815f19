"""A token's step through a GDN layer in one launch, though the layer's code asks for four ops.

The convolution's update and the rule return empty tensors, and the work is done when the norm is
called. `rewrite` has proven that the code between only takes views of them. If anything is not as
the kernel needs it, the ops run one by one after all, and fill those tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from lastbit import _core
from lastbit._ops.gdn.records import GdnInputs, GdnOptions
from lastbit._ops.norm.operators import GatedNormInputs
from lastbit._ops.step.call import RuleOptions, StepInputs
from lastbit._torch.state import mark_written

from ..gdn_operators import Call
from ..gdn_swap import GdnSwap
from ..swap import StaysEager, Swap, note, title_of
from .conv import ConvUpdate
from .gates import Gates
from .op_swap import Policy, Tensors, layout_key, same_bits, seeded_like
from .stretch import Beta, Decay, GdnOps, Stretch, grouped

_RULE = RuleOptions(None, "kv", "float32", -1)
_BATCHED = ("B",) * 6 + ("",) * 6
"""The axes of `StepInputs`, for a self-test."""


class _RuleCall(NamedTuple):
    swap: GdnSwap
    heads: tuple[Any, Any, Tensor]
    """q, k and v, as the layer passed them."""
    keywords: dict[str, Any]
    out: Tensor


class _CopyWatch(TorchFunctionMode):  # type: ignore[misc]
    """Finds the tensors that `source` is copied into."""

    def __init__(self, source: Tensor, targets: WeakTensorKeyDictionary) -> None:
        super().__init__()
        self.source, self.targets = source, targets

    def __torch_function__(
        self, function: Any, _: object, args: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        if function is Tensor.copy_ and len(args) > 1 and args[1] is self.source:
            self.targets[args[0]] = True
        return function(*args, **keywords or {})


class Step(Swap):
    op = "gdn_decode_step"

    def __init__(self, forward: Callable[..., Any], policy: Policy) -> None:
        super().__init__(forward, forward, policy.record)
        self.title, self.policy = f"the decode step in {title_of(forward)}", policy
        self.overwritten = WeakTensorKeyDictionary()
        """The states that their cache was seen to overwrite. Only these may be updated in place."""
        self.by_shape: dict[tuple[object, ...], tuple[Any, Any]] = {}

    def kernel(self, inputs: StepInputs, options: tuple[Any, Any]) -> Tensor:
        return _core.gdn_decode_step(inputs, *options, _RULE)[0]

    def test(self, like: StepInputs, options: tuple[Any, Any], update: ConvUpdate) -> None:
        """Holds the kernel to the four kernels that it stands for."""
        gate_options, norm_options = options

        def self_test() -> None:
            for tensors in seeded_like(like, _BATCHED, False)[:2]:
                x = StepInputs(*tensors)
                mixed, conv_state, _ = update.kernel(
                    None, x.x[..., None], x.conv_state, x.conv_weight, x.conv_bias
                )
                values = x.z[0].numel()
                keys = (x.x.shape[1] - values) // 2
                q, k, v = mixed[:, None, :, 0].split([keys, keys, values], 2)
                q, k = (y.unflatten(2, (-1, x.state.shape[2])) for y in (q, k))
                g, beta, _ = _core.gdn_gates(x, gate_options)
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

        kind = [x if x is None else (x.shape[1:], x.stride()[1:], x.dtype, x.device) for x in like]
        self.tested((*options, *kind), self_test, like.x.device, None)


def _is_part(x: Tensor, whole: Tensor, start: int) -> bool:
    """Whether x [B, 1, H, D] views the channels of `whole` [B, C, 1] from `start` on."""
    if x.ndim != 4 or x.shape[:2] != (len(whole), 1) or not x[0].is_contiguous():
        return False
    rows_agree = len(x) == 1 or x.stride(0) == whole.stride(0)
    return bool(rows_agree and x.data_ptr() == whole.data_ptr() + start * x.element_size())


class Stepping(Stretch):
    """One call of the layer, in which a decode step waits for the norm."""

    def __init__(self, ops: GdnOps, step: Step) -> None:
        super().__init__(ops)
        self.step = step
        self.conv: Tensors = ()
        """The tensors of the update that is waiting."""
        self.mixed: Tensor | None = None
        self.call: _RuleCall | None = None
        self.stores: list[Callable[[], object]] = []

    def updated(self, update: ConvUpdate, tensors: Tensors) -> Tensor:
        self._catch_up()
        x = tensors[0]
        if x.ndim != 3 or x.shape[2] != 1:
            return update.update(tensors)
        self.conv, self.mixed = tensors, x.new_empty(x.shape)
        return self.mixed

    def reshape(self, x: Tensor, *args: Any, **keywords: Any) -> Tensor:
        if self.conv and not keywords:
            try:
                return x.view(*args)
            except RuntimeError:  # it would be a copy, of values that are not there yet
                pass
        self._catch_up()
        return x.reshape(*args, **keywords)

    def rule(
        self, function: Callable[..., Any], q: Any, k: Any, v: Tensor, /, **keywords: Any
    ) -> Any:
        if self.conv and self.call is None and isinstance(function, GdnSwap):
            if self._can_wait(function, q, k, v, keywords):
                self.call = _RuleCall(function, (q, k, v), keywords, v.new_empty(v.shape))
                return self.call.out, keywords["initial_state"]
        self._catch_up()
        return super().rule(function, q, k, v, **keywords)

    def _can_wait(self, swap: GdnSwap, q: Any, k: Any, v: Tensor, keywords: dict[str, Any]) -> bool:
        if not (isinstance(keywords["g"], Decay) and isinstance(keywords["beta"], Beta)):
            return False
        if not swap.has_step(self.step.policy.profile, keywords):
            return False
        if keywords["initial_state"] not in self.step.overwritten:
            return False
        if isinstance(q, Tensor) != isinstance(k, Tensor):
            return False
        if not isinstance(q, Tensor):
            if q.times != k.times or not isinstance(q.times, int):
                return False
            q, k = q.x, k.x
        assert self.mixed is not None
        keys = q[0].numel()
        parts = zip((q, k, v), (0, keys, 2 * keys), strict=True)
        whole = q.shape == k.shape and 2 * keys + v[0].numel() == self.mixed.shape[1]
        return whole and all(_is_part(x, self.mixed, start) for x, start in parts)

    def store(self, method: Callable[..., Any], *args: Any, **keywords: Any) -> None:
        if self.call is not None:
            self.stores.append(lambda: method(*args, **keywords))
            return
        with _CopyWatch(args[0], self.step.overwritten):
            method(*args, **keywords)

    def norm(self, module: Module, x: Tensor, gate: Tensor) -> Tensor:
        if self.call is not None:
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
        gates = self.ops.gates[beta.scale]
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
        self._finish()
        return result.view(x.shape)

    def _require_the_rule(self, call: _RuleCall, gates: Gates, of_gates: Tensors) -> None:
        """That it would be served if it were called by itself."""
        q, k, times = grouped(*call.heads[:2])
        a, b, _, _ = gates.inputs(*of_gates)
        g, beta = a.new_empty(a.shape, dtype=torch.float32), b.new_empty(b.shape)
        state = call.keywords["initial_state"]
        call.swap.require_parity(Call(q, k, call.heads[2], g, beta, state, True, True, 64, times))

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
        if (call := self.call) is not None:
            out, state = super().rule(call.swap, *call.heads, **call.keywords)
            call.out.copy_(out)
            call.keywords["initial_state"].copy_(state)
        self._finish()

    def _finish(self) -> None:
        stores, self.stores, self.conv, self.call = self.stores, [], (), None
        for store in stores:
            store()
