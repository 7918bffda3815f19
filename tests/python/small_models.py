"""HF models of real architectures with small seeded weights, and ways to run them."""

import pytest
import torch
import transformers

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
HYBRIDS = ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid"]

_SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
_QWEN_MOE = {"head_dim": 32, "num_experts": 2, "shared_expert_intermediate_size": 16} | _EXPERTS
_OWN = {
    "qwen3_next": _HYBRID | _QWEN_MOE,
    "qwen3_5_text": _HYBRID | {"head_dim": 32},
    "qwen3_5_moe_text": _HYBRID | _QWEN_MOE,
    "olmo_hybrid": _HYBRID | {"linear_key_head_dim": 96, "linear_value_head_dim": 192},
    "kimi_linear": {
        "layer_types": _HYBRID["layer_types"],
        "mlp_layer_types": ["dense", "dense"],
        "linear_num_heads": 2,
        "linear_head_dim": 64,
        "num_key_value_heads": 4,
        "kv_lora_rank": 16,
    },
    "gptj": {"rotary_dim": 8},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 2},
    "gemma3_text": {"head_dim": 16},
    "qwen3": {"head_dim": 16},
    "glm": {"head_dim": 16},
    "roformer": {"is_decoder": True, "rotary_value": True},
    "deepseek_v3": {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16},
}


def build(family, device="cpu", dtype=torch.bfloat16, **changes):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    config = transformers.AutoConfig.for_model(family, **_SIZES | _OWN.get(family, {}) | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):  # HF's initial value forgets the state within a token
            torch.nn.init.constant_(parameter, -6.0)
    return model.to(device).eval()


def tokens(model, length=9, batch=2):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(3, 64, (batch, length), generator=generator).to(model.device)


@torch.no_grad()
def logits(model, length=9, batch=2):
    return model(tokens(model, length, batch), use_cache=False).logits


@torch.no_grad()
def decoded(model, length=9, steps=2, batch=2):
    """The logits of the prefill and of each cached step."""
    ids = tokens(model, length + steps, batch)
    results = [model(ids[:, :length], use_cache=True)]
    for i in range(length, length + steps):
        results.append(model(ids[:, i : i + 1], past_key_values=results[-1].past_key_values))
    return [result.logits for result in results]


def trained(model, length=9):
    """The logits, and the gradient of every parameter."""
    ids = tokens(model, length)
    model.zero_grad()
    result = model(ids, labels=ids, use_cache=False)
    result.loss.backward()
    return [result.logits, *(parameter.grad for parameter in model.parameters())]


def reasons(handle):
    return " ".join(reason for each in handle.eager.values() for reason in each)


def layer_reasons(handle):
    return " ".join(reason for each in handle.layer_eager.values() for reason in each)


def gdn_layer(model):
    first = model.model.layers[0]
    return first.linear_attn if hasattr(first, "linear_attn") else first.self_attn
