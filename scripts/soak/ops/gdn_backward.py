"""The gradients that autograd finds through the chunked rule."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import torch
from draws import Call, Draws, Function, Tensors

import lastbit as lb

from .gdn import prefill

LAYOUTS = ("dense", "dense", "dense", "heads first", "broadcast", "partly broadcast", "missing")
"""Of the gradient that a result gets from the loss."""


def _upstream(draws: Draws, result: torch.Tensor, layout: str) -> torch.Tensor:
    scale = draws.choice((1, 1, 1, 1e-6, 1e-30, 1e-39, 1e-44))
    normal = partial(
        draws.normal, dtype=result.dtype, scale=scale, density=draws.choice((1, 1, 0.13, 0.01))
    )
    shape = list(result.shape)
    if layout == "heads first":
        shape[1], shape[2] = shape[2], shape[1]
        return normal(shape).transpose(1, 2)
    if layout != "dense":
        shape = [1 if layout == "broadcast" or draws.chance(0.5) else size for size in shape]
    return normal(shape).expand(result.shape)


def training(draws: Draws) -> Call:
    forward = prefill(draws, largest_group=draws.choice((1, 4, 4, 128)))
    of_state = draws.choice(("missing", draws.choice(LAYOUTS)))
    layouts = (draws.choice(LAYOUTS[:-1] if of_state == "missing" else LAYOUTS), of_state)
    seed = draws.getrandbits(63)

    def gradients(rule: Function, x: Tensors) -> Sequence[torch.Tensor]:
        leaves = {name: value.detach().requires_grad_() for name, value in x.items()}
        same_draws = Draws(seed)
        results, upstream = [], []
        for result, layout in zip(rule(leaves), layouts, strict=True):
            if layout != "missing":
                results.append(result)
                upstream.append(_upstream(same_draws, result, layout).to(result.device))
        found: Sequence[torch.Tensor] = torch.autograd.grad(
            results, list(leaves.values()), upstream, materialize_grads=True
        )
        return found

    return dataclasses.replace(
        forward,
        details=f"{forward.details} upstream={layouts}",
        ours=partial(gradients, forward.ours),
        eager=partial(gradients, forward.eager),
    )


DRAWS: dict[str, Callable[[Draws], Call]] = {}
if lb.profile_for() == "hf-5.17-hopper" and hasattr(lb, "chunk_gated_delta_rule_backward"):
    DRAWS["training"] = training
