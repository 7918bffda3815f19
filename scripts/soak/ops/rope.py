"""RoPE in Qwen3.5's recipe, with its gradients."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from draws import DTYPES, Call, Draws, Tensors, eager_function

import lastbit as lb


def rope(draws: Draws) -> Call:
    head_size = draws.choice((64, 128, 256, 256, 2 * draws.size(160)))
    width = 2 * draws.choice((head_size // 2, max(head_size // 8, 1), draws.size(head_size // 2)))
    heads, key_heads = draws.size(64), draws.size(16)
    most = max(min(draws.elements(), 1 << 28) // (max(heads, key_heads) * head_size), 1)
    batch, tokens = draws.factors(draws.count(most), 16)
    dtype = draws.choice(DTYPES)
    table_dtype = draws.choice((dtype, dtype, torch.float32))
    table_batch = draws.choice((1, batch))
    magnitude = draws.choice((1, 1, 1e-7, 1e-40, 1.8e4))
    density = draws.choice((1, 1, 0.13))

    def inputs() -> Tensors:
        x = {
            name: draws.normal((batch, tokens, count, head_size), dtype, magnitude, density)
            for name, count in (("q", heads), ("k", key_heads))
        }
        angles = draws.normal((table_batch, tokens, width), torch.float32, 3, density)
        return x | {"cos": angles.cos().to(table_dtype), "sin": angles.sin().to(table_dtype)}

    def both_passes(
        function: Callable[..., Sequence[torch.Tensor]], x: Tensors
    ) -> Sequence[torch.Tensor]:
        leaves = [x[name].transpose(1, 2).detach().requires_grad_() for name in "qk"]
        results = function(*leaves, x["cos"], x["sin"])
        upstream = [result.detach() for result in results]
        return [*upstream, *torch.autograd.grad(results, leaves, upstream)]

    return Call(
        f"B={batch} T={tokens} heads={heads}/{key_heads} D={head_size} width={width}",
        f"{dtype} {table_dtype=} {table_batch=} {magnitude=} {density=}",
        batch * tokens * max(heads, key_heads) * head_size,
        inputs,
        partial(both_passes, lb.rope),
        partial(both_passes, eager_function("apply_rotary_pos_emb")),
    )


DRAWS = {"rope": rope}
