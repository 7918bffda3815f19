"""The gates, the norms and RoPE from positions, against the eager references of their specs."""

import torch
from draws import DTYPES, Call, Draws, Tensors

import lastbit as lb


def _rows(draws: Draws, row_size: int) -> list[int]:
    """A batch, heads and tokens."""
    return draws.factors(draws.count(max(min(draws.elements(), 1 << 28) // row_size, 1)), 8, 64)


def _head_size(draws: Draws) -> int:
    return draws.choice((128, 128, 256, 256, 2 * draws.size(63), 4 * draws.size(64, 32)))


def gates(draws: Draws) -> Call:
    from lastbit._ops.gates.spec import eager_gates

    channels = draws.choice(((), (), (draws.size(128),)))
    batch, heads, tokens = _rows(draws, 4 * max(channels, default=1))
    dtype = draws.choice(DTYPES)
    parameters = draws.choice((dtype, torch.float32))
    magnitude = draws.choice((1e-40, 1e-3, 2, 10, 60))
    options = draws.choice(({}, {"beta_factor": 2.0}, {"softplus": "log"}, {"lower_bound": -5.0}))
    shape = (batch, tokens, heads)

    def inputs() -> Tensors:
        return {
            "a": draws.normal((*shape, *channels), dtype, magnitude),
            "b": draws.normal(shape, dtype, magnitude),
            "A_log": draws.normal((heads,), parameters, 2),
            "dt_bias": draws.normal((heads * max(channels, default=1),), parameters, 3, 0.8),
        }

    return Call(
        f"{(*shape, *channels)}",
        f"{dtype} {parameters=} {magnitude=} {options}",
        batch * tokens * heads * max(channels, default=1),
        inputs,
        lambda x: lb.gdn_gates(**x, **options),
        lambda x: eager_gates(**x, **options),
    )


def gated_norm(draws: Draws) -> Call:
    from lastbit._ops.norm.spec import eager_gated_norm

    size = _head_size(draws)
    batch, heads, tokens = _rows(draws, size)
    dtype = draws.choice(DTYPES)
    weights = draws.choice((dtype, dtype, torch.float32))
    magnitude = draws.choice((1, 1, 1e-3, 1e-20, 1e-40, 300))
    density = draws.choice((1, 1, 0.13))
    options = {
        "eps": draws.choice((1e-6, 1e-5)),
        "activation": draws.choice(("silu", "sigmoid")),
        "rounding": draws.choice(("step", "wide")),
    }
    shape = (batch, tokens, heads, size)

    def inputs() -> Tensors:
        return {
            "x": draws.normal(shape, dtype, magnitude, density),
            "gate": draws.normal(shape, dtype, draws.choice((2, 60)), density),
            "weight": draws.normal((size,), weights, 1, density),
        }

    return Call(
        f"{shape}",
        f"{dtype} {weights=} {magnitude=} {density=} {options}",
        batch * tokens * heads * size,
        inputs,
        lambda x: [lb.gated_rms_norm(**x, **options)],
        lambda x: [eager_gated_norm(**x, **options)],
    )


def norm_rope(draws: Draws) -> Call:
    from lastbit._ops.norm.spec import eager_norm_rope

    size = _head_size(draws)
    width = 2 * draws.choice((size // 2, max(size // 8, 1), draws.size(size // 2)))
    batch, heads, tokens = _rows(draws, size)
    key_heads = draws.size(heads)
    dtype = draws.choice(DTYPES)
    one_plus, rounding = draws.choice(((True, "wide"), (False, "wide"), (False, "step")))
    weights = dtype if rounding == "step" else draws.choice((dtype, torch.float32))
    magnitude = draws.choice((1, 1, 1e-3, 1e-20, 1e-40, 300))
    density = draws.choice((1, 1, 0.13))
    options = {"one_plus_weight": one_plus, "rounding": rounding}

    def inputs() -> Tensors:
        x = {}
        for name, count in (("q", heads), ("k", key_heads)):
            # As in Qwen3.5, where each head of q lies beside its gate.
            both = draws.normal((batch, tokens, count, 2 * size), dtype, magnitude, density)
            x[name] = both[..., :size].transpose(1, 2)
            x[f"{name}_weight"] = draws.normal((size,), weights, 1, density)
        angles = draws.normal((draws.choice((1, batch)), tokens, width), torch.float32, 3, density)
        return x | {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}

    return Call(
        f"B={batch} T={tokens} heads={heads}/{key_heads} D={size} {width=}",
        f"{dtype} {weights=} {magnitude=} {density=} {options}",
        batch * tokens * heads * size,
        inputs,
        lambda x: lb.norm_rope(**x, **options),
        lambda x: eager_norm_rope(**x, **options),
    )


def rope_positions(draws: Draws) -> Call:
    from lastbit._ops.positions.spec import eager_rope_positions

    size = draws.choice((64, 128, 256))
    batch, heads, tokens = _rows(draws, 4 * size)
    dtype = draws.choice(DTYPES)
    axes = draws.choice(((), (3,)))
    reach = draws.choice((100, 1e5, 1e7))
    small = lb.cases.rope_positions(tokens=1, head_size=size)
    config = small["config"]

    def inputs() -> Tensors:
        q, k = (draws.normal((batch, tokens, n, size), dtype).transpose(1, 2) for n in (heads, 1))
        positions = draws.normal((*axes, batch, tokens), torch.int64, reach).abs()
        inv_freq = torch.from_numpy(small["inv_freq"]).cuda()
        return {"q": q, "k": k, "position_ids": positions, "inv_freq": inv_freq}

    return Call(
        f"B={batch} T={tokens} H={heads} D={size} {axes=}",
        f"{dtype} {reach=}",
        batch * tokens * heads * size,
        inputs,
        lambda x: lb.rope_positions(**x, config=config),
        lambda x: eager_rope_positions(**x, config=config),
    )


# The first release has none of these ops.
DRAWS = {draw.__name__: draw for draw in (gates, gated_norm, norm_rope, rope_positions)}
DRAWS = DRAWS if hasattr(lb, "gdn_gates") else {}
