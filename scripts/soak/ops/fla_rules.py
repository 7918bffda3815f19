"""Both forms of the gated delta rule under the profile fla-0.6-hopper, against live FLA."""

import importlib.util
from collections.abc import Sequence
from functools import partial

import torch
from draws import Call, Draws, Tensors

import lastbit as lb

# FLA compiles and tunes itself again for each of these, which takes minutes.
# dtype, beta's dtype, head size, key heads, value heads
FORMS = (
    (torch.bfloat16, torch.bfloat16, 128, 32, 32),
    (torch.bfloat16, torch.float32, 128, 2, 6),
    (torch.float16, torch.float16, 128, 1, 1),
    (torch.float16, torch.float32, 64, 4, 8),
    (torch.bfloat16, torch.bfloat16, 64, 3, 3),
)


def _call(draws: Draws, prefill: bool) -> Call:
    dtype, beta_dtype, size, key_heads, heads = draws.choice(FORMS)
    batch = draws.choice((1, 1, 4)) if prefill else draws.size(256)
    most = max(draws.elements() // (batch * heads * size), 1) if prefill else 9
    lengths = [draws.count(most)]
    if batch == 1 and draws.chance(0.4):
        lengths += [draws.size(200) for _ in range(draws.size(40))]
        draws.shuffle(lengths)
    decay = draws.choice((0, 0.01, 0.01, 0.3, 2, 16, 200))
    density = draws.choice((1, 1, 1, 0.13, 0.01))
    magnitude = draws.choice((1, 1, 1, 1, 30, 1e-6, 1e-30, 1e-39))
    likeness = draws.choice((0, 0, 1, 10))
    l2norm = likeness > 0 or draws.chance(0.7)
    with_state, tokens_last = draws.chance(0.6), draws.chance(0.2)
    options = {"output_final_state": draws.chance(0.8), "use_qk_l2norm_in_kernel": l2norm}
    gates = (batch, sum(lengths), heads)

    def tokens(heads: int, scale: float) -> torch.Tensor:
        if tokens_last:  # as a convolution leaves them
            return draws.normal((batch, heads, size, gates[1]), dtype, scale, density).movedim(3, 1)
        return draws.normal((*gates[:2], heads, size), dtype, scale, density)

    def inputs() -> Tensors:
        spread = 1 if l2norm else size**-0.5
        x = {
            "q": tokens(key_heads, spread),
            "k": tokens(key_heads, spread).add_(draws.normal((size,), dtype, likeness)),
            "v": tokens(heads, magnitude),
            "g": -draws.normal(gates, torch.float32, decay).abs(),
            "beta": draws.normal(gates, beta_dtype).sigmoid(),
        }
        if with_state:
            shape = (batch * len(lengths), heads, size, size)
            x["initial_state"] = draws.normal(shape, torch.float32, magnitude, density)
        if len(lengths) > 1:
            x["cu_seqlens"] = torch.tensor([0, *lengths], device="cuda").cumsum(0)
        return x

    def ours(x: Tensors) -> Sequence[torch.Tensor]:
        rule = lb.chunk_gated_delta_rule if prefill else lb.recurrent_gated_delta_rule
        return [y for y in rule(**x, **options, profile="fla-0.6-hopper") if y is not None]

    def live(x: Tensors) -> Sequence[torch.Tensor]:
        from fla.ops import gated_delta_rule as rules

        from lastbit._evidence.fla import l2norm_held

        rule = rules.chunk_gated_delta_rule if prefill else rules.fused_recurrent_gated_delta_rule
        with l2norm_held():
            return [y for y in rule(**x, **options) if y is not None]

    shape = f"B={batch} T={'+'.join(map(str, lengths))} Hk={key_heads} Hv={heads} K=V={size}"
    details = (
        f"{dtype} {beta_dtype=} {decay=} {density=} {magnitude=} {likeness=} {with_state=} "
        f"{tokens_last=} {options}"
    )
    elements = batch * heads * size * max(gates[1], len(lengths) * size)
    return Call(shape, details, elements, inputs, ours, live, finite_only=True)


_DRAWS = {"fla-prefill": partial(_call, prefill=True), "fla-decode": partial(_call, prefill=False)}
DRAWS = _DRAWS if importlib.util.find_spec("fla") else {}
