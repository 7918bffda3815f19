"""Shows that `lb.patch` changes no bit of a model's results, and what it does to their time.

The models have the architectures and layer sizes of Qwen3.5-9B and SmolLM2-135M. Their weights are
seeded, not trained, so nothing is downloaded. The exit code is 1 if a bit differs, or if a call
stays eager.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import lastbit as lb

# Whenever FLA imports, HF's models call it in place of the eager rule, which is the baseline here.
sys.modules["fla"] = None  # type: ignore[assignment]

SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e5},
}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}


@dataclass
class Task:
    name: str
    run: Callable[[Any, Any], list[torch.Tensor]]
    prepare: Callable[[Any], Any] = lambda model: None
    """Not timed; `run` gets the model and its result."""


def build(config: Any, attention: str) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation=attention
        )
    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):  # HF's initial value forgets the state within a token
            torch.nn.init.constant_(parameter, -6.0)
    return model.eval()


def inference(model: Any, tokens: int, steps: int) -> list[Task]:
    ids = torch.randint(model.config.vocab_size, (1, tokens + steps), device=model.device)

    @torch.no_grad()
    def prefill(model: Any, logits_to_keep: int) -> Any:
        return model(ids[:, :tokens], use_cache=True, logits_to_keep=logits_to_keep)

    @torch.no_grad()
    def decode(model: Any, cache: Any) -> list[torch.Tensor]:
        # torch would pick cuDNN's attention, whose bits in decode vary from run to run.
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return [model(x, past_key_values=cache).logits for x in ids[:, tokens:].split(1, dim=1)]

    return [
        Task(f"prefill of {tokens}, every token's logits", lambda m, _: [prefill(m, 0).logits]),
        Task(f"prefill of {tokens}, the last token's", lambda m, _: [prefill(m, 1).logits]),
        Task(f"{steps} cached decode steps", decode, lambda m: prefill(m, 1).past_key_values),
    ]


def training(model: Any, batch: int, tokens: int) -> list[Task]:
    ids = torch.randint(model.config.vocab_size, (batch, tokens), device=model.device)

    def step(model: Any, _: None) -> list[torch.Tensor]:
        result = model(ids, labels=ids, use_cache=False)
        return [result.logits.detach(), *torch.autograd.grad(result.loss, [*model.parameters()])]

    return [Task(f"logits and all gradients, {batch} x {tokens}", step)]


def run_once(task: Task, model: Any) -> tuple[list[torch.Tensor], float]:
    """The results, and the wall time in ms."""
    prepared = task.prepare(model)
    torch.cuda.synchronize()
    start = time.perf_counter()
    results = task.run(model, prepared)
    torch.cuda.synchronize()
    return results, (time.perf_counter() - start) * 1e3


def report(title: str, model: Any, tasks: list[Task], repeats: int) -> bool:
    """A first run gives the bits. Then the model and its patched copy are timed in turns."""
    print(f"\n{title}, BF16, seeded weights")
    print(f"  {'':42}{'values that differ':>24}{'eager':>12}{'patched':>12}{'speed-up':>10}")
    models = (model, copy.deepcopy(model))
    patch = lb.patch(models[1])
    sound = True
    for task in tasks:
        wanted, got = (run_once(task, each)[0] for each in models)
        pairs = zip(got, wanted, strict=True)
        differing = sum(
            int((x.view(torch.int16) != y.view(torch.int16)).count_nonzero()) for x, y in pairs
        )
        sound &= differing == 0 and all(bool(x.isfinite().all() and x.any()) for x in wanted)
        share = f"{differing:,} of {sum(x.numel() for x in wanted):,}"
        turns = [[run_once(task, each)[1] for each in models] for _ in range(repeats)]
        eager_ms, ms = map(statistics.median, zip(*turns, strict=True))
        print(f"  {task.name:42}{share:>24}{eager_ms:9.1f} ms{ms:9.1f} ms{eager_ms / ms:9.2f}x")
    print("  " + str(patch).replace("\n", "\n  "), flush=True)
    return sound and not (patch.eager or patch.layer_eager or patch.replaced)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="how many of Qwen3.5-9B's 32")
    parser.add_argument("--tokens", type=int, default=8192, help="the length of its prefill")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU, and torch finds none")
    transformers.logging.set_verbosity_error()
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}, lastbit {lb.__version__}")

    # The defaults of this class are the 9B model's sizes.
    config = transformers.Qwen3_5TextConfig(
        num_hidden_layers=options.layers, rope_parameters=QWEN_ROPE
    )
    qwen = build(config, "sdpa")
    title = f"Qwen3.5-9B, {options.layers} layers"
    sound = report(title, qwen, inference(qwen, options.tokens, 64), options.repeats)
    del qwen
    # The fused attention kernels' backward passes are not repeatable, with or without a patch.
    config = transformers.Qwen3_5TextConfig(
        num_hidden_layers=4, vocab_size=4096, rope_parameters=QWEN_ROPE
    )
    qwen = build(config, "eager")
    title = "Qwen3.5-9B, 4 layers, a vocabulary of 4096"
    sound &= report(title, qwen, training(qwen, 1, 2048), options.repeats)
    smol = build(transformers.LlamaConfig(**SMOLLM2), "eager")
    sound &= report("SmolLM2-135M", smol, training(smol, 4, 512), options.repeats)
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
