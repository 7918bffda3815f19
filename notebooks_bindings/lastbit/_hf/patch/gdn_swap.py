"""Stands in for HF's chunked or recurrent gated delta rule."""

import sys
from collections.abc import Callable, Sequence

import torch

from lastbit import _core, cases
from lastbit._base.arrays import Tensor
from lastbit._base.compare import compare
from lastbit._base.foreign import Foreign, Function, Keywords
from lastbit._base.profiles import DEFAULT_PROFILE, profile_for
from lastbit._ops.gdn.backward import BackwardInputs, Gradients
from lastbit._ops.gdn.records import GdnInputs, GdnOptions
from lastbit._torch import autograd, library
from lastbit._torch.state import tracked

from .gdn_operators import ARRAYS, NODE, RULE, Call, Form, Results, Upstream
from .swap import (
    Record,
    StaysEager,
    Swap,
    autocast_dtype,
    fla_within,
    mode_obstacle,
    note,
    tensor_obstacle,
    warn_once,
)

_RULES = {
    "torch_chunk_gated_delta_rule": "chunked",
    "torch_recurrent_gated_delta_rule": "recurrent",
}
_KDA_RULES = {
    "chunk_kimi_delta_attention": "chunked",
    "recurrent_kimi_delta_attention": "recurrent",
}
PLAIN = Form()
_KERNELS = {"chunked": "chunk_gated_delta_rule", "recurrent": "recurrent_gated_delta_rule"}
# Batch, key heads and tokens, on both sides of the sizes at which eager changes its orders.
_TEST_SHAPES = {"chunked": ((1, 2, 70), (2, 6, 150)), "recurrent": ((1, 2, 1), (2, 6, 3))}
_CLOSE = 0.01
"""The relative error allowed between eager on a CPU and eager on a GPU."""
_PACKED = (
    "lastbit.patch ignores cu_seqlens, as HF's eager rule does: packed sequences share one state. "
    "lastbit.chunk_gated_delta_rule(..., cu_seqlens=...) keeps them apart"
)


def is_rule(name: str) -> bool:
    return name in _RULES


def is_rule_or_kda(name: str) -> bool:
    return name in _RULES or name in _KDA_RULES


def _matmuls_use_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):  # once this is set, torch refuses to read the old flag
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)


class GdnSwap(Swap):
    op = "gated_delta_rule"

    def __init__(
        self, name: str, function: Function, current: Function, record: Record, gpu_bits: bool
    ) -> None:
        super().__init__(function, current, record)
        self.rule, self.is_kda = (_RULES | _KDA_RULES)[name], name in _KDA_RULES
        self.gpu_bits = gpu_bits
        self.profile = profile_for(getattr(sys.modules.get("transformers"), "__version__", None))
        self.has_kernels = _core.profiles[self.profile].on_gpu
        if fla_within(current):
            record.replaced[self.title] = "FLA"

    def call_in(self, form: Form, q: Tensor, k: Tensor, v: Tensor, keywords: Keywords) -> Foreign:
        if self.retired:
            return self.current(*form.as_eager_has(q, k, v), **keywords)
        return self.call(self.named((q, k, v), keywords), form)

    def has_step(self, profile: str, keywords: Keywords) -> bool:
        """Whether the decode step's kernel, in that profile, computes what this call asks for."""
        flags = ("output_final_state", "use_qk_l2norm_in_kernel")
        known = ("g", "beta", "initial_state", *flags)
        for name, x in keywords.items():
            if x is not None and name not in known and name in (*self.parameters, "cu_seqlens"):
                return False
        return (
            (self.rule, self.profile) == ("recurrent", profile)
            and not (self.retired or self.failure)
            and all(keywords.get(name) is True for name in flags)
            and isinstance(keywords.get("initial_state"), torch.Tensor)
        )

    def _by_body(self, given: Keywords, form: Form) -> Foreign:
        first = self.parameters[:3]
        if form.repeats > 1 or form.relaid:
            heads = form.as_eager_has(*[given[name] for name in first])
            given = {**given, **self.named(heads, {})}
        return self.body(**given)

    def call(self, given: Keywords, form: Form = PLAIN) -> Foreign:
        if given.get("cu_seqlens") is not None and "cu_seqlens" not in self.parameters:
            warn_once(self.token, _PACKED)
        given = {name: x for name, x in given.items() if name in self.parameters}
        if reason := self.failure or self._refusal(given):
            note(self.token, reason)
            return self._by_body(given, form)
        call = Call(**given, repeats=form.repeats, relaid=form.relaid)
        if not torch.compiler.is_compiling():
            return self.serve(call)
        out, state = library.call(RULE, call, self.token)
        return out, state if call.output_final_state else None

    def _obstacle(self, given: Keywords) -> str:
        if not all(name in Call._fields for name in given):
            return "its arguments are not those of a known form"
        tensors = [x for x in given.values() if isinstance(x, torch.Tensor)]
        return mode_obstacle() or tensor_obstacle(tensors)

    def _refusal(self, given: Keywords) -> str:
        """What can be told without the tensors' memory, and so while torch.compile traces. Whether
        a gradient is wanted plays no part, so that training has the arithmetic of inference."""
        if reason := self._obstacle(given):
            return reason
        if given["query"].is_cpu and not self.gpu_bits:
            return "on a CPU eager adds in other orders; gpu_bits=True gives the GPU's bits"
        if given["query"].is_cuda and not self.has_kernels:
            return f"{self.profile}, the profile of this transformers release, has no GPU kernel"
        if given["query"].is_cuda and self.is_kda and self.rule == "chunked":
            return "the chunked rule with a gate for each channel has no GPU kernel"
        old = self.profile != DEFAULT_PROFILE
        if autocast_dtype(given["query"]) is not None and (old or self.rule == "chunked"):
            return "autocast changes eager's arithmetic"
        return ""

    def serve(self, call: Call) -> Foreign:
        try:
            if self.failure:
                raise StaysEager(self.failure)
            self.require_parity(call)
            return autograd.call(NODE, call, self) if tracked(call) else self.kernel(call)
        except StaysEager as refusal:
            note(self.token, str(refusal))
            return self._eager(call)

    def kernel(self, call: Call) -> Results:
        results, _ = self.launch(self._run, call)
        return results

    def gradients(self, call: Call, upstream: Upstream) -> Gradients:
        """Where no kernel has eager's bits for them, eager runs again and autograd finds them."""
        try:
            self.require_parity(call)
            if self.rule != "chunked":
                raise StaysEager("lastbit has none for the recurrent rule")
            if self.is_kda:
                raise StaysEager("lastbit has none with a gate for each channel")
            if gap := _core.gdn_gradient_gap(*self._arguments(call)):
                raise StaysEager(f"they are outside the envelope: {gap}")
            self._pass_once(self._test_gradients, call)
            found, gap = self.launch(self._run_back, call, upstream, count=False)
            if gap:  # by the layout of upstream
                raise StaysEager(f"they are outside the envelope: {gap}")
            return found
        except StaysEager as refusal:
            note(self.token, f"for its gradients, {refusal}")
            return self._eager_gradients(call, upstream)

    def _eager(self, call: Call) -> Foreign:
        given = {k: x for k, x in call._asdict().items() if k in self.parameters}
        return self._by_body(given, Form(call.repeats, call.relaid))

    def _arguments(self, call: Call) -> tuple[GdnInputs, GdnOptions]:
        options = GdnOptions(call.use_qk_l2norm_in_kernel, None, call.chunk_size, self.profile)
        return call.inputs(), options

    def _eager_gradients(self, call: Call, upstream: Upstream) -> Gradients:
        """By torch.func, which unlike autograd also works inside an operator."""
        used = [i for i, x in enumerate(upstream) if x is not None]

        def results(arrays: dict[str, Tensor]) -> list[Tensor]:
            both = self._eager(call._replace(**arrays))
            return [both[i] for i in used]

        arrays = {name: x.detach() for name in ARRAYS if (x := getattr(call, name)) is not None}
        (found,) = torch.func.vjp(results, arrays)[1]([upstream[i] for i in used])
        q, k, v, g, beta, state = map(found.get, ARRAYS)
        return q, k, v, g, beta, state

    def _run(self, call: Call) -> tuple[Results, str]:
        kernel = getattr(_core, _KERNELS[self.rule])
        out, state, gap = kernel(*self._arguments(call), call.output_final_state, False)
        return (out, state), gap

    def _run_back(self, call: Call, upstream: Upstream) -> tuple[Gradients, str]:
        inputs, options = self._arguments(call)
        return _core.chunk_gated_delta_rule_backward(BackwardInputs(*inputs, *upstream), options)

    def _require_envelope(self, call: Call) -> None:
        try:
            gap = self.launch(_core.gdn_parity_gap, self.rule, *self._arguments(call), count=False)
        except (TypeError, ValueError) as error:
            gap = str(error)
        if gap:
            raise StaysEager(f"it is outside the envelope: {gap}")

    def require_parity(self, call: Call) -> None:
        self._require_envelope(call)
        if call.initial_state is not None and not call.initial_state.is_contiguous():
            raise StaysEager("eager's final state would keep the initial state's unusual strides")
        if self.rule == "chunked" and call.query.is_cuda and _matmuls_use_tf32():
            raise StaysEager("TF32 is on, which changes eager's matmuls")
        self._pass_once(self._test_results, call)

    def _pass_once(self, test: Callable[[Call], None], like: Call) -> None:
        """Runs a self-test on calls of this kind, unless it has been run."""
        q = like.query
        settings: tuple[object, ...] = ()
        if self.rule == "chunked" and q.is_cuda:
            blas = torch.backends.cuda.preferred_blas_library()
            settings = (blas, torch.are_deterministic_algorithms_enabled())
        dtypes = [None if x is None else x.dtype for x in like.inputs()]
        sizes = (q.shape[3], like.value.shape[3], like.value.shape[2] // q.shape[2])
        autocast = autocast_dtype(q)
        flags = (like.use_qk_l2norm_in_kernel, like.g.ndim, like.repeats, like.relaid)
        kind = (q.device, autocast, *flags, *sizes, *dtypes, *settings)

        def test_each() -> None:
            for shape in _TEST_SHAPES[self.rule]:
                test(seeded_call(like, *shape, *sizes))

        self.tested((test.__name__, *kind), test_each, q.device, autocast)

    def _test_results(self, call: Call) -> None:
        ours, _ = self.launch(self._run, call, count=False)
        _require_same(("output", "final state"), ours, self._eager(call))

    def _test_gradients(self, call: Call) -> None:
        results, _ = self.launch(self._run, call, count=False)
        upstream = Upstream(*results)
        ours, _ = self.launch(self._run_back, call, upstream, count=False)
        names = [f"gradient of {name}" for name in ARRAYS]
        _require_same(names, ours, self._eager_gradients(call, upstream))


class Unswapped(Swap):
    """Leaves every call to the function that was there, and says why."""

    def __init__(self, function: Function, current: Function, record: Record, reason: str) -> None:
        super().__init__(function, current, record)
        self.reason = reason

    def __call__(self, *args: object, **keywords: object) -> object:
        note(self.token, self.reason)
        return self.current(*args, **keywords)


def seeded_call(
    like: Call, batch: int, key_heads: int, tokens: int, key_size: int, value_size: int, group: int
) -> Call:
    case = cases.gated_delta_rule(
        batch=batch,
        tokens=tokens,
        heads=key_heads * group,
        key_heads=key_heads,
        key_size=key_size,
        value_size=value_size,
        dtype="float32",
        with_state=True,
        channel_gates=like.g.ndim == 4,
        l2norm=like.use_qk_l2norm_in_kernel,
    )
    tensors = {
        hf_name: torch.from_numpy(case[name]).to(x.device, x.dtype)
        for hf_name, name in zip(ARRAYS, GdnInputs._fields, strict=False)
        if (x := getattr(like, hf_name)) is not None
    }
    return like._replace(output_final_state=True, **tensors)


def _require_same(names: Sequence[str], ours: Sequence[Tensor], eager: Sequence[Tensor]) -> None:
    """On a CPU eager has other bits by design, so there the results only have to be close."""
    for name, actual, expected in zip(names, ours, eager, strict=True):
        if actual is None:
            continue
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            raise StaysEager(f"eager's {name} has another dtype or shape")
        comparison = compare(actual, expected)
        if not (comparison.equal if actual.is_cuda else comparison.rel_l2_error < _CLOSE):
            raise StaysEager(f"the self-test's {name} differs from eager's: {comparison}")
