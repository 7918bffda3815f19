"""The trials that real flash-linear-attention (FLA) answers, for the profile that follows it."""

import importlib
import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from lastbit._base.arrays import Array
from lastbit._base.foreign import Foreign, Keywords
from lastbit._base.profiles import FLA_NORM_SAMPLE
from lastbit._ops.spec import peer

from .trials import Trial, results_in

PACKAGES = ("fla-core", "triton")
_RULES = {"prefill": "chunk_gated_delta_rule", "decode": "fused_recurrent_gated_delta_rule"}
_INVERSE_KERNELS = (
    "solve_tril_16x16_kernel",
    "merge_16x16_to_32x32_inverse_kernel",
    "merge_16x16_to_64x64_inverse_kernel",
)
_INVERSE_WARPS = 4

LONG_PREFILL = Trial(
    "prefill",
    {"tokens": FLA_NORM_SAMPLE // (2 * 128), "heads": 2, "key_heads": 1, "with_state": True},
)
"""Long enough to show how the l2norm was tuned."""


def available() -> bool:
    return importlib.util.find_spec("fla") is not None


def trials() -> Iterator[Trial]:
    """What scripts/record.py records. FLA compiles again for each dtype, size and head count."""
    yield LONG_PREFILL
    for op, tokens in (("prefill", 150), ("decode", 3)):
        usual: Keywords = {"tokens": tokens, "heads": 2, "key_heads": 1, "with_state": True}
        alike = usual | {"similarity": 0.7, "decay": 1e-3}
        yield Trial(op, usual | {"batch": 2})
        yield Trial(op, usual | {"l2norm": False}, {"scale": 0.3})
        yield Trial(op, usual | {"decay": 50.0})
        yield Trial(op, usual | {"magnitude": 1e-39})
        yield Trial(op, usual | {"beta_range": [0.0, 2.0]})
        yield Trial(op, alike)
        yield Trial(op, alike | {"beta_dtype": "float32"})
        yield Trial(op, alike | {"dtype": "float16"})
        yield Trial(op, alike | {"dtype": "float16", "magnitude": 1e-5})
        yield Trial(op, alike | {"key_size": 64, "key_heads": 2, "with_state": False})
        packed = alike | {"tokens": 150, "with_state": False}
        yield Trial(op, packed, {"cu_seqlens": [0, 1, 20, 120, 150]})
    for tokens in (1, 17, 32, 33, 64, 65):
        yield Trial("prefill", usual | {"tokens": tokens})
    for size in (16, 32, 64):
        yield Trial("inverse", {"count": 3, "size": size, "similarity": 0.5}, {"method": "fla"})
    # The form that sums in another order. It takes this many tokens for that to change an output.
    for dtype, tokens in (("bfloat16", 600), ("float16", 150)):
        form = usual | {"dtype": dtype, "tokens": tokens, "l2norm": False}
        yield Trial("decode", form, {"output_final_state": False})


@contextmanager
def _held(tuners: Sequence[Foreign], warps: int, **constants: int) -> Iterator[None]:
    """Offers each autotuner one configuration, so that it does not look in its cache either."""
    offered = [tuner.configs for tuner in tuners]
    try:
        for tuner in tuners:
            alike = (c for c in tuner.configs if constants.items() <= c.kwargs.items())
            tuner.configs = [next(c for c in alike if c.num_warps == warps)]
        yield
    finally:
        for tuner, configs in zip(tuners, offered, strict=True):
            tuner.configs = configs


def l2norm_held(rows: int = 32, warps: int = 4) -> AbstractContextManager[None]:
    """The chunked rule has the profile's bits only if each thread of its l2norm gets at least 8
    elements, as it does with these defaults."""
    return _held([peer("fla.modules.norm.l2norm", "l2norm_fwd_kernel")], warps, BT=rows)


def results(trial: Trial, inputs: Keywords) -> tuple[Array, ...]:
    """What the installed FLA returns. `inputs` are tensors on a GPU."""
    if trial.op == "inverse":
        l, module = inputs["l"], importlib.import_module("fla.ops.utils.solve_tril")
        # It has other bits on each number of warps.
        with _held([getattr(module, name).fn for name in _INVERSE_KERNELS], _INVERSE_WARPS):
            inverse = module.solve_tril(l.view(1, -1, 1, l.shape[-1]), output_dtype=l.dtype)
        return (inverse.view_as(l),)
    arguments: Keywords = dict(inputs)
    if offsets := inputs.get("cu_seqlens"):
        arguments["cu_seqlens"] = peer("torch", "tensor")(offsets, device=inputs["q"].device)
    return results_in(peer("fla.ops.gated_delta_rule", _RULES[trial.op])(**arguments))
