"""The benchmark's row for a patched GDN layer, at Qwen3.5-9B's sizes."""

from functools import partial
from importlib.util import find_spec

from lastbit._base.arrays import Tensor
from lastbit._base.foreign import Keywords
from lastbit._base.timing import Call
from lastbit._ops.gdn.call import chunk_gated_delta_rule
from lastbit._ops.spec import Benchmark, Contenders, peer

_MODELING = "transformers.models.qwen3_5.modeling_qwen3_5"


def _layer(rule: Keywords, patched: bool) -> Call:
    """HF's layer, whose input projections return stored results, and which has no other."""
    import torch

    from .patch import patch

    like, config = rule["v"], peer("transformers", "Qwen3_5TextConfig")(hidden_size=1)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        layer = peer(_MODELING, "Qwen3_5GatedDeltaNet")(config, 0).to(like).requires_grad_(False)
    generator = torch.Generator(like.device).manual_seed(0)

    def stored(result: Tensor, _: Tensor) -> Tensor:
        return result

    for name, child in layer.named_children():
        if name.startswith("in_proj"):
            result = like.new_empty(*like.shape[:2], child.out_features)
            child.forward = partial(stored, result.normal_(generator=generator))
    layer.out_proj = torch.nn.Identity()
    call = partial(layer, like.new_zeros(*like.shape[:2], 1))
    if patched:
        handle = patch(layer)
        call()
        if handle.eager or handle.layer_eager:
            raise RuntimeError("; ".join(str(handle).splitlines()[1:]))
    return call


def _rule_alone(rule: Keywords) -> Call:
    def call() -> None:
        chunk_gated_delta_rule(**rule)

    return call


def _contenders(rule: Keywords) -> Contenders:
    unpatched = "HF with FLA" if find_spec("fla") else "eager"
    return {
        "lastbit": partial(_layer, rule, patched=True),
        unpatched: partial(_layer, rule, patched=False),
        "lastbit's rule alone": partial(_rule_alone, rule),
    }


PATCHED_LAYER = Benchmark(
    "patched GDN layer less its projections, B1 T8192, 16/32 heads",
    {"batch": 1, "tokens": 8192, "heads": 32, "key_heads": 16},
    contenders=_contenders,
)
