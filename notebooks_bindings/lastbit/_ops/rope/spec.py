"""RoPE's spec."""

from collections.abc import Callable, Iterator
from functools import partial
from random import Random

from lastbit._base import eager
from lastbit._base.arrays import Array, Tensor, dtype_name, is_tensor
from lastbit._base.foreign import Foreign, Keywords
from lastbit._base.timing import Call
from lastbit._ops.spec import (
    DTYPES,
    Benchmark,
    Contenders,
    Headline,
    Mode,
    Recorded,
    Spec,
    copying,
    peer,
)

from . import cases, oracle
from .call import rope, rope_backward
from .operators import ROTATE, ROTATE_BACK, Pair


def eager_rope(q: Array, k: Array, cos: Array, sin: Array, unsqueeze_dim: int = 1) -> Pair:
    q, k = eager.function("apply_rotary_pos_emb")(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)
    return q, k


def _upstream(q: Array, k: Array, cos: Array) -> list[Array]:
    """q and k stand in for their results' gradients, widened if the tables promote them."""
    if dtype_name(cos.dtype) == dtype_name(q.dtype):
        return [q, k]
    return [x.float() if is_tensor(x) else x.astype("float32") for x in (q, k)]


def _our_gradients(q: Array, k: Array, cos: Array, sin: Array, unsqueeze_dim: int) -> Pair:
    grad_q, grad_k = _upstream(q, k, cos)
    return rope_backward(grad_q, grad_k, cos, sin, unsqueeze_dim, dtype=q.dtype)


def _eager_gradients(q: Tensor, k: Tensor, cos: Array, sin: Array, unsqueeze_dim: int) -> Pair:
    leaves = [x.detach().requires_grad_() for x in (q, k)]
    results = eager_rope(leaves[0], leaves[1], cos, sin, unsqueeze_dim)
    grad_q, grad_k = peer("torch.autograd", "grad")(results, leaves, _upstream(q, k, cos))
    return grad_q, grad_k


def _draw(rng: Random) -> Keywords:
    head_size = rng.choice([2, 7, 32, 64, 80, 128, 256])
    batch = rng.randint(1, 3)
    widths = [w for w in (head_size // 2 * 2, 16, 32, 64, 10) if w <= head_size]
    return {
        "batch": batch,
        "tokens": rng.choice([1, rng.randint(2, 50), rng.randint(500, 1500)]),
        "heads": rng.randint(1, 9),
        "key_heads": rng.randint(1, 5),
        "head_size": head_size,
        "rotary_size": rng.choice(widths),
        "table_dtype": rng.choice([None, None, *DTYPES]),
        "table_batch": rng.choice([1, batch]),
        "angles": rng.choice(["halves", "lanes"]),
        "unsqueeze_dim": rng.choice([1, 2]),
        "magnitude": rng.choice([1, 1, 1e-7, 1e-40, 1.8e4]),
    }


def _recorded() -> Iterator[Recorded]:
    for dtype, subnormal in zip(DTYPES, (1e-40, 1e-7, 1e-45), strict=True):
        case = {"batch": 2, "tokens": 33, "key_heads": 2, "dtype": dtype}
        yield Recorded(case)
        yield Recorded(case | {"rotary_size": 22, "angles": "lanes", "unsqueeze_dim": 2})
        yield Recorded(case | {"table_dtype": "float32", "table_batch": 1, "rotary_size": 32})
        yield Recorded(case | {"magnitude": subnormal, "rotary_size": 32})


def _peers(inputs: Keywords, backward: bool = False) -> Contenders:
    import torch

    def compiled(emulate: bool) -> object:
        torch.compiler.reset()
        options = {"emulate_precision_casts": emulate}
        return torch.compile(eager.function("apply_rotary_pos_emb"), dynamic=False, options=options)

    def prepare(get: Callable[[], Foreign]) -> Call:
        function = get()
        # Liger works in place, so each contender has its own q and k.
        q, k, grad_q, grad_k = (inputs[name].clone() for name in "qkqk")
        if not backward:
            return partial(function, q, k, inputs["cos"], inputs["sin"])
        results = function(q.requires_grad_(), k.requires_grad_(), inputs["cos"], inputs["sin"])

        def call() -> object:
            # Waking autograd's worker thread can take longer than the kernel, whoever wrote it.
            with torch.autograd.set_multithreading_enabled(False):
                return torch.autograd.grad(results, (q, k), (grad_q, grad_k), retain_graph=True)

        return call

    functions: dict[str, Callable[[], object]] = {
        "lastbit": lambda: rope,
        "eager": lambda: eager.function("apply_rotary_pos_emb"),
        "torch.compile": partial(compiled, False),
        "torch.compile, emulated casts": partial(compiled, True),
    }
    if inputs["cos"].shape[-1] == inputs["q"].shape[-1]:  # Liger rotates whole heads only
        functions["Liger"] = lambda: peer("liger_kernel.transformers.rope", "liger_rotary_pos_emb")
    contenders: Contenders = {name: partial(prepare, get) for name, get in functions.items()}
    return contenders | {"copy": lambda: copying(inputs["q"], inputs["k"])}


_LLAMA = {"heads": 32, "key_heads": 8, "head_size": 128, "table_batch": 1}
_QWEN = {"heads": 16, "key_heads": 4, "head_size": 256, "rotary_size": 64}


def _long_rows(title: str) -> list[Benchmark]:
    case = {"batch": 4, "tokens": 4096, "table_batch": 1}
    return [
        Benchmark(f"{title}, B4 T4096, 32/8 heads of 128", case | _LLAMA),
        Benchmark(f"{title}, B4 T4096, 16/4 heads, 64 of 256", case | _QWEN),
    ]


_FORWARD = Mode(
    ours=rope,
    eager=eager_rope,
    draw=_draw,
    recorded=list(_recorded()),
    benchmarks=[
        *_long_rows("rope forward"),
        Benchmark("rope call, B1 T1", {"tokens": 1, **_LLAMA}, host_bound=True),
        Benchmark("cpu rope twin, B1 T4096, 32/8 heads of 128", {"tokens": 4096, **_LLAMA}, "cpu"),
    ],
    peers=_peers,
    headline=lambda n: Headline("RoPE", f"T{n}, 16/4 heads, 64 of 256", {"tokens": n, **_QWEN}),
)
_BACKWARD = Mode(
    ours=_our_gradients,
    eager=_eager_gradients,
    draw=_draw,
    recorded=_FORWARD.recorded,
    benchmarks=_long_rows("rope backward"),
    peers=partial(_peers, backward=True),
)
_MODES = {"rope": _FORWARD, "rope_backward": _BACKWARD}
ROPE = Spec("rope", oracle.rope, cases.rope, (ROTATE, ROTATE_BACK), _MODES)
