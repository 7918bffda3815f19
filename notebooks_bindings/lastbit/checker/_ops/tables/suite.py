"""The cases for RoPE's tables."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lastbit.checker._op import Op
from lastbit.checker._trial import Arrays, Trial

# Each side of where BF16 (256), TF32 and FP16 (2048) stop counting, and of FP16's range.
_LONG = (255, 256, 257, 1001, 2048, 2049, 4095, 4097, 32767, 65535, 65537, 131071, 262143)
_SPREAD = (0, 1, 2, 3, 7, 30, 100, 255, 1000, 2047, 4095, 20000, 100000)
_YARN = {"factor": 16.0, "original_max_position_embeddings": 4096}


def config_of(
    size: tuple[int, int], rope_type: str = "default", **parameters: Any
) -> dict[str, Any]:
    """In the spellings of transformers 4 and 5 at once."""
    shared = {"rope_theta": 1e4, "partial_rotary_factor": size[1] / size[0]}
    shared |= {name: parameters.pop(name) for name in list(shared) if name in parameters}
    limit = parameters.pop("max_position_embeddings", 2**18)
    scaling = {"rope_type": rope_type, **parameters}
    return {
        "head_dim": size[0],
        "hidden_size": 4 * size[0],
        "num_attention_heads": 4,
        "max_position_embeddings": limit,
        **shared,
        "rope_scaling": scaling if len(scaling) > 1 else None,
        "rope_parameters": scaling | shared,
    }


def _scalings(pairs: int) -> dict[str, dict[str, Any]]:
    """The first word of each name is the type."""
    longrope = {
        "short_factor": [1 + i / 64 for i in range(pairs)],
        "long_factor": [1.5 + i for i in range(pairs)],
        "max_position_embeddings": 2**17,
    }
    llama3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
    yarn = _YARN | {"max_position_embeddings": 2**16}
    return {
        "linear": {"factor": 4.0},
        "dynamic": {"factor": 2.0, "max_position_embeddings": 4096},
        "dynamic-within": {"factor": 2.0},
        "yarn": yarn,
        "yarn-mscales-1": yarn | {"mscale": 1.0, "mscale_all_dim": 1.0},
        "yarn-mscales": yarn | {"mscale": 1.0, "mscale_all_dim": 0.5},
        "yarn-attention-factor": yarn | {"attention_factor": 0.875},
        "yarn-betas": yarn | {"beta_fast": 16.0, "beta_slow": 2.0, "rope_theta": 1e6},
        "yarn-untruncated": yarn | {"truncate": False, "rope_theta": 150000.0},
        # Its ramp ends past the last pair.
        "yarn-long-ramp": {"factor": 2.0, "original_max_position_embeddings": 2**17},
        "longrope": longrope | {"original_max_position_embeddings": 4096, "factor": 32.0},
        "longrope-within": longrope | {"original_max_position_embeddings": 2**17, "factor": 1.0},
        "llama3": llama3 | {"factor": 8.0, "original_max_position_embeddings": 8192},
        "proportional": {"partial_rotary_factor": 0.25, "rope_theta": 1e6},
    }


def _case(config: dict[str, Any], positions: Sequence[Any]) -> Arrays:
    return {"config": config, "position_ids": np.array(positions, np.int64)}


def suite(op: Op, dtype: str) -> Iterator[Trial]:
    sizes = op.contract.sizes or ((64, 64), (128, 128))
    home, batch = sizes[0], 3 if op.tries("batches") else 1

    def drawn(name: str, *shape: int) -> Any:
        return op.random(name, shape, distribution="uniform", scale=250).astype(np.int64)

    for name, positions in (("first", [0, 1, 2]), ("first-reversed", [3, 2, 1, 0])):
        yield op.trial(name, "probe", dtype, _case(config_of(home), [positions]))
    for size in sizes:
        for theta in (1e4, 5e5, 1e7):
            name = f"size-{size[0]}x{size[1]}-theta-{theta:.0f}"
            config = config_of(size, rope_theta=theta)
            yield op.trial(name, "ordinary", dtype, _case(config, [range(40)]))
            yield op.trial(f"{name}-long", "long", dtype, _case(config, [(0, 1, *_LONG)]))
    for rows, tokens in ((1, 1), (batch, 1), (1, 9)):
        name = f"shape-{rows}x{tokens}"
        yield op.trial(name, "ordinary", dtype, _case(config_of(home), drawn(name, rows, tokens)))
    plain = op.trial("plain", "ordinary", dtype, _case(config_of(home), drawn("plain", batch, 9)))
    yield plain
    if dtype == op.contract.dtypes[0]:
        yield from (t for t in op.shared_relatives(plain) if t.family != "far")
    if not op.contract.sizes:
        for n in (2, 80, 256):
            case = _case(config_of((n, n)), [range(9)])
            yield op.trial(f"size-{n}", "ordinary", dtype, case, "odd_sizes")
        case = _case(config_of((256, 64), rope_theta=1e7), [_SPREAD])
        yield op.trial("partial", "partial", dtype, case, "partial_width")

    pairs = home[1] // 2
    for name, parameters in _scalings(pairs).items():
        rope_type = name.partition("-")[0]
        case = _case(config_of(home, rope_type, **parameters), [_SPREAD])
        yield op.trial(name, rope_type, dtype, case, rope_type)
    third = pairs * 5 // 16
    for name, extra in (("mrope", {}), ("mrope_interleaved", {"mrope_interleaved": True})):
        config = config_of(
            home, "default", mrope_section=[pairs - 2 * third, third, third], **extra
        )
        yield op.trial(f"{name}-012", "mrope", dtype, _case(config, [[[0]], [[1]], [[2]]]), name)
        yield op.trial(name, "mrope", dtype, _case(config, drawn(name, 3, batch, 9)), name)
