"""Tells a capture what one of the layer's ops was given, and what it returned."""

from torch import Tensor

from lastbit._base.foreign import Keywords

from ..swap import StaysEager
from .op_swap import OpSwap, Options
from .operators import Tensors


def report(
    swap: OpSwap[Options], tensors: Tensors, inputs: Keywords, results: dict[str, Tensor]
) -> None:
    """`tensors` are the call's, as the swap takes them. `inputs` are the keywords of lastbit's
    function. An op that is none of lastbit's is left out, since no oracle would fit it."""
    try:
        found = swap.options(tensors)
    except StaysEager as reason:
        swap.record.warn_once(f"lastbit.capture leaves out {swap.title}: {reason}")
        return
    options = {name: getattr(found, name) for name in getattr(found, "_fields", ())}
    options.pop("profile", None)
    for listener in swap.policy.listeners:
        listener(swap.op, inputs, options, results)
