"""The benchmark's rows: the inputs of each, and every implementation that can take them."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import lastbit as lb
from lastbit._base.timing import Call, bare_solve
from lastbit._evidence.trials import Trial
from lastbit._hf import eager

Inputs = dict[str, Any]
Contenders = dict[str, Callable[[], Call]]
"""By name, a function that prepares the call to time. It raises ImportError for a missing peer."""


@dataclass(frozen=True)
class Workload:
    name: str
    trial: Trial
    contenders: Callable[[Inputs], Contenders]
    device: str = "cuda"
    host_bound: bool = False
    """Time the calls from Python, rather than the GPU's work."""


def _peer(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _copy(*tensors: Any) -> Call:
    """One `copy_` of as many bytes as the tensors hold."""
    source = torch.cat([x.flatten() for x in tensors])
    target = torch.empty_like(source)

    def call() -> None:
        target.copy_(source)

    return call


def _rope_functions() -> dict[str, Callable[[], Any]]:
    def compiled(emulate: bool) -> Any:
        torch.compiler.reset()
        options = {"emulate_precision_casts": emulate}
        return torch.compile(eager.function("apply_rotary_pos_emb"), dynamic=False, options=options)

    return {
        "lastbit": lambda: lb.rope,
        "eager": lambda: eager.function("apply_rotary_pos_emb"),
        "torch.compile": partial(compiled, False),
        "torch.compile, emulated casts": partial(compiled, True),
        "Liger": lambda: _peer("liger_kernel.transformers.rope", "liger_rotary_pos_emb"),
    }


def _rope(inputs: Inputs, backward: bool = False) -> Contenders:
    def prepare(get: Callable[[], Any]) -> Call:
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

    functions = _rope_functions()
    if inputs["cos"].shape[-1] < inputs["q"].shape[-1]:
        del functions["Liger"]  # it rotates whole heads only
    contenders: Contenders = {name: partial(prepare, get) for name, get in functions.items()}
    return contenders | {"copy": lambda: _copy(inputs["q"], inputs["k"])}


def _gdn(inputs: Inputs) -> Contenders:
    def fla(name: str) -> Call:
        return partial(_peer("fla.ops.gated_delta_rule", name), **inputs)

    if inputs["q"].shape[1] > 1:
        return {
            "lastbit": lambda: partial(lb.chunk_gated_delta_rule, **inputs),
            "eager": lambda: _eager_rule("torch_chunk_gated_delta_rule", inputs),
            "FLA": partial(fla, "chunk_gated_delta_rule"),
        }
    return {
        "lastbit": lambda: partial(lb.recurrent_gated_delta_rule, **inputs),
        "eager": lambda: _eager_rule("torch_recurrent_gated_delta_rule", inputs),
        "FLA": partial(fla, "fused_recurrent_gated_delta_rule"),
        "copy": lambda: _copy(inputs["initial_state"]),
    }


def _eager_rule(name: str, inputs: Inputs) -> Call:
    keywords = {key: value for key, value in inputs.items() if key not in ("q", "k", "v")}
    return partial(eager.function(name), inputs["q"], inputs["k"], inputs["v"], **keywords)


def _inverse(inputs: Inputs) -> Contenders:
    l = inputs["l"]

    def fla() -> Call:
        solve = _peer("fla.ops.utils.solve_tril", "solve_tril")
        stacked = l.view(1, -1, 1, l.shape[-1])  # [B, T, H, n]
        return lambda: solve(stacked).view_as(l)

    return {
        "lastbit": lambda: partial(lb.tri_inverse, l, method="torch"),
        "eager": lambda: bare_solve(l),
        "lastbit, substitution": lambda: partial(lb.tri_inverse, l),
        "lastbit, doubling": lambda: partial(lb.tri_inverse, l, method="doubling"),
        "FLA": fla,
        "copy": lambda: _copy(l),
    }


def _conv(inputs: Inputs) -> Contenders:
    return {
        "lastbit": lambda: partial(lb.causal_conv1d, **inputs),
        "eager": lambda: partial(eager.causal_conv1d, **inputs),
        "copy": lambda: _copy(inputs["x"]),
    }


def _token_loop(q: Any, k: Any, v: Any, g: Any, beta: Any) -> tuple[Any, Any]:
    """The reference that people write for themselves: the definition, in torch, in FP64."""
    q, k, v, g, beta = (x.double().transpose(0, 1) for x in (q, k, v, g, beta))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    state = v.new_zeros(*k.shape[1:], v.shape[-1])
    outputs = []
    for t in range(len(q)):
        state = state * g[t].exp()[..., None, None]
        delta = (v[t] - torch.einsum("bhk,bhkv->bhv", k[t], state)) * beta[t][..., None]
        state = state + k[t][..., None] * delta[..., None, :]
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[t], state) * q.shape[-1] ** -0.5)
    return torch.stack(outputs, 1), state


def _oracle(inputs: Inputs) -> Contenders:
    return {
        "lastbit": lambda: partial(lb.oracle.gated_delta_rule, **inputs, progress=False),
        "torch FP64 loop": lambda: partial(
            _token_loop, *(inputs[x] for x in ("q", "k", "v", "g", "beta"))
        ),
    }


def _without_peers(contenders: Callable[[Inputs], Contenders], inputs: Inputs) -> Contenders:
    return {name: each for name, each in contenders(inputs).items() if name in ("lastbit", "eager")}


def workloads() -> Iterator[Workload]:
    llama = {"heads": 32, "key_heads": 8, "head_size": 128, "table_batch": 1}
    qwen = {"heads": 16, "key_heads": 4, "head_size": 256, "rotary_size": 64, "table_batch": 1}
    for label, heads in (("32/8 heads of 128", llama), ("16/4 heads, 64 of 256", qwen)):
        trial = Trial("rope", {"batch": 4, "tokens": 4096, **heads})
        yield Workload(f"rope forward, B4 T4096, {label}", trial, _rope)
        yield Workload(f"rope backward, B4 T4096, {label}", trial, partial(_rope, backward=True))
    yield Workload(
        "rope call, B1 T1", Trial("rope", {"tokens": 1, **llama}), _rope, host_bound=True
    )

    for batch in (64, 256, 1):
        trial = Trial("decode", {"batch": batch, "tokens": 1, "heads": 32, "with_state": True})
        name = "decode call, B1" if batch == 1 else f"decode, B{batch}"
        yield Workload(f"{name}, 32 heads", trial, _gdn, host_bound=batch == 1)

    for batch, tokens, count in (
        (1, 8192, 32),
        (8, 2048, 32),
        (1, 8192, 16),
        (1, 8192, 64),
        (1, 128, 32),
        (1, 512, 32),
        (1, 81920, 32),
    ):
        trial = Trial("prefill", {"batch": batch, "tokens": tokens, "heads": count})
        yield Workload(f"prefill, B{batch} T{tokens}, {count} heads", trial, _gdn)
    yield Workload("inverse, 4096 of 64x64", Trial("inverse", {"count": 4096}), _inverse)
    trial = Trial("conv", {"tokens": 8192, "channels": 8192})
    yield Workload("convolution, B1 T8192, 8192 channels", trial, _conv)

    trial = Trial("prefill", {"tokens": 2048, "heads": 16})
    yield Workload(
        "cpu prefill twin, B1 T2048, 16 heads", trial, partial(_without_peers, _gdn), "cpu"
    )
    yield Workload("cpu oracle, B1 T2048, 16 heads", trial, _oracle, "cpu")
    trial = Trial("rope", {"tokens": 4096, **llama})
    yield Workload(
        "cpu rope twin, B1 T4096, 32/8 heads of 128", trial, partial(_without_peers, _rope), "cpu"
    )
