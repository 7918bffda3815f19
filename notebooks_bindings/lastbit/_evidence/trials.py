"""A trial is one seeded call that both lastbit and real HF eager can answer."""

from dataclasses import dataclass, field
from typing import Any

from lastbit import cases
from lastbit._base.arrays import Array, dtype_name, is_tensor
from lastbit._base.profiles import DEFAULT_PROFILE
from lastbit._hf import eager as _eager
from lastbit._ops.conv.call import causal_conv1d, causal_conv1d_update
from lastbit._ops.gdn.call import chunk_gated_delta_rule, recurrent_gated_delta_rule
from lastbit._ops.inverse.call import tri_inverse
from lastbit._ops.rope.call import rope, rope_backward

GDN_OPS = ("prefill", "decode")

_GENERATORS: dict[str, Any] = {
    "rope": cases.rope,
    "rope_backward": cases.rope,
    "prefill": cases.gated_delta_rule,
    "decode": cases.gated_delta_rule,
    "inverse": cases.tri_inverse,
    "conv": cases.causal_conv1d,
}


@dataclass(frozen=True)
class Trial:
    op: str
    case: dict[str, Any]
    """The generator's keywords."""
    options: dict[str, Any] = field(default_factory=dict)
    """More keywords, which HF's function takes too."""

    @property
    def name(self) -> str:
        settings = (f"{key}={value}" for key, value in (self.case | self.options).items())
        return " ".join((self.op, *settings))

    def inputs(self, device: str | None = None) -> dict[str, Any]:
        """NumPy arrays, or tensors on `device`."""
        case: dict[str, Any] = _GENERATORS[self.op](**self.case)
        if self.op in GDN_OPS:
            case["output_final_state"] = True
        case |= self.options
        return case if device is None else cases.to_torch(case, device)

    def ours(self, inputs: dict[str, Any], profile: str = DEFAULT_PROFILE) -> tuple[Array, ...]:
        if self.op in GDN_OPS:
            rule = chunk_gated_delta_rule if self.op == "prefill" else recurrent_gated_delta_rule
            return _present(rule(**inputs, profile=profile))
        if self.op == "rope":
            return rope(**inputs)
        if self.op == "rope_backward":
            tables = (inputs["cos"], inputs["sin"], inputs["unsqueeze_dim"])
            grad_q, grad_k = self._upstream(inputs)
            return rope_backward(grad_q, grad_k, *tables, dtype=inputs["q"].dtype)
        if self.op == "inverse":
            return (tri_inverse(**inputs, method="torch"),)
        return _convolve(causal_conv1d, causal_conv1d_update, inputs)

    def eager(self, inputs: dict[str, Any]) -> tuple[Array, ...]:
        """`inputs` are tensors. The profile is that of the installed transformers."""
        if self.op == "prefill":
            return _present(_eager.chunk_gated_delta_rule(**inputs))
        if self.op == "decode":
            return _present(_eager.recurrent_gated_delta_rule(**inputs))
        if self.op == "rope":
            return tuple(_eager.rope(**inputs))
        if self.op == "rope_backward":
            import torch

            leaves = {name: inputs[name].detach().requires_grad_() for name in "qk"}
            results = _eager.rope(**inputs | leaves)
            return tuple(
                torch.autograd.grad(results, list(leaves.values()), self._upstream(inputs))
            )
        if self.op == "inverse":
            return (_eager.tri_inverse(**inputs),)
        return _convolve(_eager.causal_conv1d, _eager.causal_conv1d_update, inputs)

    @staticmethod
    def _upstream(inputs: dict[str, Any]) -> list[Array]:
        """q and k stand in for their results' gradients, widened if the tables promote them."""
        grads = [inputs["q"], inputs["k"]]
        if dtype_name(inputs["cos"].dtype) == dtype_name(inputs["q"].dtype):
            return grads
        return [x.float() if is_tensor(x) else x.astype("float32") for x in grads]


def _present(results: tuple[Array, ...]) -> tuple[Array, ...]:
    return tuple(x for x in results if x is not None)


def _convolve(prefill: Any, update: Any, inputs: dict[str, Any]) -> tuple[Array, ...]:
    if "state" not in inputs:
        return (prefill(**inputs),)
    state = inputs["state"].clone() if is_tensor(inputs["state"]) else inputs["state"].copy()
    return update(**inputs | {"state": state}), state
