"""Stands in for HF's chunked or recurrent gated delta rule."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from lastbit import _core, cases
from lastbit._base.arrays import Array
from lastbit._base.compare import compare
from lastbit._base.eager import wrappers
from lastbit._base.profiles import DEFAULT_PROFILE, profile_for
from lastbit._ops.gdn.call import GdnInputs, GdnOptions, results_like
from lastbit._torch import library
from lastbit._torch.operator import Operator

from .swap import (
    SWAPS,
    Record,
    StaysEager,
    Swap,
    autocast_dtype,
    mode_obstacle,
    note,
    tensor_obstacle,
    warn_once,
)

_RULES = {
    "torch_chunk_gated_delta_rule": "chunked",
    "torch_recurrent_gated_delta_rule": "recurrent",
}
_KERNELS = {"chunked": "chunk_gated_delta_rule", "recurrent": "recurrent_gated_delta_rule"}
_HF_NAMES = {"q": "query", "k": "key", "v": "value"} | {
    x: x for x in ("g", "beta", "initial_state")
}
# Batch, key heads and tokens, on both sides of the sizes at which eager changes its orders.
_TEST_SHAPES = {"chunked": ((1, 2, 70), (2, 6, 150)), "recurrent": ((1, 2, 1), (2, 6, 3))}
_CLOSE = 0.01
"""The relative error allowed between eager on a CPU and eager on a GPU."""
_PACKED = (
    "lastbit.patch ignores cu_seqlens, as HF's eager rule does: packed sequences share one state. "
    "lastbit.chunk_gated_delta_rule(..., cu_seqlens=...) keeps them apart"
)


class Call(NamedTuple):
    """HF's arguments, under HF's names."""

    query: Array
    key: Array
    value: Array
    g: Array
    beta: Array
    initial_state: Array | None = None
    output_final_state: bool = False
    use_qk_l2norm_in_kernel: bool = False
    chunk_size: int = 64

    def inputs(self) -> GdnInputs:
        return GdnInputs(self.query, self.key, self.value, self.g, self.beta, self.initial_state)


def is_rule(name: str) -> bool:
    return name in _RULES


def _held_by(function: Any) -> Iterator[Any]:
    for wrapper in wrappers(function):
        yield wrapper
        for cell in getattr(wrapper, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # an empty cell
                yield cell.cell_contents


def _is_fla(x: Any) -> bool:
    return callable(x) and str(getattr(x, "__module__", "")).partition(".")[0] == "fla"


def _matmuls_use_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):  # once this is set, torch refuses to read the old flag
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)


class GdnSwap(Swap):
    op = "gated_delta_rule"

    def __init__(
        self, name: str, function: Any, current: Any, record: Record, gpu_bits: bool
    ) -> None:
        super().__init__(function, current, record)
        self.rule = _RULES[name]
        self.gpu_bits = gpu_bits
        self.profile = profile_for(getattr(sys.modules.get("transformers"), "__version__", None))
        if any(map(_is_fla, _held_by(current))):
            record.replaced[self.title] = "FLA"

    def call(self, given: dict[str, Any]) -> Any:
        if given.get("cu_seqlens") is not None and "cu_seqlens" not in self.parameters:
            warn_once(self.token, _PACKED)
        given = {name: x for name, x in given.items() if name in self.parameters}
        if reason := self.failure or self._refusal(given):
            note(self.token, reason)
            return self.body(**given)
        call = Call(**given)
        if not torch.compiler.is_compiling():
            return self.serve(call)
        out, state = library.call(_RULE, call, self.token)
        return out, state if call.output_final_state else None

    def _refusal(self, given: dict[str, Any]) -> str:
        """What can be told without the tensors' memory, and so while torch.compile traces."""
        if not all(name in Call._fields for name in given):
            return "its arguments are not those of a known form"
        tensors = [x for x in given.values() if isinstance(x, torch.Tensor)]
        if reason := mode_obstacle() or tensor_obstacle(tensors):
            return reason
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return "it needs a gradient, which lastbit's rule does not give"
        if tensors[0].is_cpu and not self.gpu_bits:
            return "on a CPU eager adds in other orders; gpu_bits=True gives the GPU's bits"
        old = self.profile != DEFAULT_PROFILE
        if old and tensors[0].is_cuda:
            return f"{self.profile}, the profile of this transformers release, has no GPU kernel"
        if autocast_dtype(tensors[0]) is not None and (old or self.rule == "chunked"):
            return "autocast changes eager's arithmetic"
        return ""

    def serve(self, call: Call) -> Any:
        try:
            if self.failure:
                raise StaysEager(self.failure)
            self._require_parity(call)
            return self.launch(self._kernel, call)
        except StaysEager as refusal:
            note(self.token, str(refusal))
            return self._eager(call)

    def _eager(self, call: Call) -> Any:
        return self.body(**{k: x for k, x in call._asdict().items() if k in self.parameters})

    def _arguments(self, call: Call) -> tuple[GdnInputs, GdnOptions]:
        options = GdnOptions(call.use_qk_l2norm_in_kernel, None, call.chunk_size, self.profile)
        return call.inputs(), options

    def _kernel(self, call: Call) -> tuple[Array, Array]:
        kernel = getattr(_core, _KERNELS[self.rule])
        out, state, _ = kernel(*self._arguments(call), call.output_final_state, False)
        return out, state

    def _require_parity(self, call: Call) -> None:
        q, state = call.query, call.initial_state
        try:
            gap = self.launch(_core.gdn_parity_gap, self.rule, *self._arguments(call), count=False)
        except (TypeError, ValueError) as error:
            gap = str(error)
        if gap:
            raise StaysEager(f"it is outside the envelope: {gap}")
        if state is not None and not state.is_contiguous():
            raise StaysEager("eager's final state would keep the initial state's unusual strides")
        settings: tuple[Any, ...] = ()
        if self.rule == "chunked" and q.is_cuda:
            if _matmuls_use_tf32():
                raise StaysEager("TF32 is on, which changes eager's matmuls")
            blas = torch.backends.cuda.preferred_blas_library()
            settings = (blas, torch.are_deterministic_algorithms_enabled())
        group = call.value.shape[2] // q.shape[2]
        dtypes = [None if x is None else x.dtype for x in call.inputs()]
        sizes = (q.shape[3], call.value.shape[3], group)
        autocast = autocast_dtype(q)
        kind = (q.device, autocast, call.use_qk_l2norm_in_kernel, *sizes, *dtypes, *settings)
        self.tested(kind, lambda: self._self_test(call, *sizes), q.device, autocast)

    def _self_test(self, like: Call, key_size: int, value_size: int, group: int) -> None:
        """On a CPU eager has other bits by design, so there the results only have to be close."""
        for batch, key_heads, tokens in _TEST_SHAPES[self.rule]:
            case = cases.gated_delta_rule(
                batch=batch,
                tokens=tokens,
                heads=key_heads * group,
                key_heads=key_heads,
                key_size=key_size,
                value_size=value_size,
                dtype="float32",
                with_state=True,
                l2norm=like.use_qk_l2norm_in_kernel,
            )
            tensors = {
                hf_name: torch.from_numpy(case[name]).to(x.device, x.dtype)
                for name, hf_name in _HF_NAMES.items()
                if (x := getattr(like, hf_name)) is not None
            }
            call = like._replace(output_final_state=True, **tensors)
            results = zip(
                self.launch(self._kernel, call, count=False), self._eager(call), strict=True
            )
            for name, (actual, expected) in zip(("output", "final state"), results, strict=True):
                if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
                    raise StaysEager(f"eager's {name} has another dtype or shape")
                comparison = compare(actual, expected)
                if not (comparison.equal if actual.is_cuda else comparison.rel_l2_error < _CLOSE):
                    raise StaysEager(f"the self-test's {name} differs from eager's: {comparison}")


def _run(call: Call, token: str) -> tuple[Array, Array | None]:
    """The envelope depends on sizes that a graph may not know, so it is checked at run time."""
    out, state = SWAPS[token].serve(call)
    return out.contiguous(), None if state is None else state.contiguous()


_RULE = Operator(
    "patched_gated_delta_rule",
    _run,
    lambda call, _: results_like(call.inputs(), call.output_final_state),
)
