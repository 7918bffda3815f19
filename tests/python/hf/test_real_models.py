"""The three ops on tensors captured from real models, and `lb.patch` on trained weights."""

import warnings

import pytest
import torch
import transformers

import lastbit as lb
from lastbit import cases, oracle
from lastbit._ops.inverse.spec import eager_inverse
from lastbit._ops.registry import MODES
from lastbit._ops.rope.spec import eager_rope
from small_models import DEVICES, build, tokens

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN = "Qwen/Qwen3.5-0.8B"
QWEN_LAYER = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "layer_types": None,
    "num_attention_heads": 8,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "initializer_range": 0.02,
}
TEXT = (
    "A floating-point sum depends on the order of its terms, so two correct kernels rarely agree "
    "in the last bit. A model that samples will sooner or later pick another word because of it. "
)
BF16_ROUNDING = 2**-9
FP32_ERROR = 2**-24 * 32

pytestmark = pytest.mark.network


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)


def encode(name, repeats):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer(TEXT * repeats, return_tensors="pt").input_ids


def captured(model, ids, directory, op):
    """Each layer's inputs in a prefill and in one cached step."""
    with torch.no_grad(), lb.capture(model, directory, calls=2) as paths:
        cache = model(ids[:, :-1], use_cache=True, logits_to_keep=1).past_key_values
        model(ids[:, -1:], past_key_values=cache)
    found = [case for case in map(cases.load, paths) if case.op == op]
    assert found
    return found


@pytest.fixture(scope="module")
def smollm2():
    try:
        return load(SMOLLM2)
    except OSError as error:
        pytest.skip(f"{SMOLLM2} did not download: {str(error).splitlines()[0]}")


@pytest.fixture(scope="module")
def rule_cases(tmp_path_factory):
    try:
        model, ids = load(QWEN), encode(QWEN, 4)
    except OSError:
        warnings.warn(
            f"{QWEN} did not download: using its architecture with SEEDED weights", stacklevel=1
        )
        model = build("qwen3_5_text", **QWEN_LAYER)
        ids = tokens(model, 150, batch=1)
    return captured(model, ids, tmp_path_factory.mktemp("qwen"), "gated_delta_rule")


def run_rule(whose, inputs):
    """`whose` is "ours" or "eager"."""
    rule = getattr(MODES["decode" if inputs["q"].shape[1] == 1 else "prefill"], whose)
    return rule(**inputs, output_final_state=True)


def l_matrices(rule_cases):
    for case in rule_cases:
        if case.inputs["q"].shape[1] > 1:
            yield oracle.gated_delta_rule_stages(**case.inputs)["l"].astype("float32")


@pytest.mark.parametrize("device", DEVICES)
def test_rope_has_eagers_bits_in_every_layer(smollm2, tmp_path, device):
    found = captured(smollm2.cpu(), encode(SMOLLM2, 1), tmp_path, "rope")
    assert len(found) == 2 * smollm2.config.num_hidden_layers
    for case in found:
        inputs = cases.to_torch(case.inputs, device)
        lb.assert_bit_equal(lb.rope(**inputs), eager_rope(**inputs), name=case.label)


@pytest.mark.parametrize("device", DEVICES)
def test_a_patched_smollm2_has_the_same_logits_and_gradients(smollm2, device):
    model, ids = smollm2.to(device), encode(SMOLLM2, 1)[:, :12].to(device)
    model.set_attn_implementation("eager" if device == "cuda" else "sdpa")  # for repeatable bits

    def step():
        result = model(ids, labels=ids)
        return result.logits, *torch.autograd.grad(result.loss, [*model.parameters()])

    expected = step()
    with lb.patch(model) as p:
        lb.assert_bit_equal(step(), expected)
    assert (p.calls["rope"], p.eager) == (model.config.num_hidden_layers, {})


def test_the_rule_is_as_accurate_as_its_dtypes_allow(rule_cases):
    for case in rule_cases:
        out, state = run_rule("ours", case.inputs)
        true_out, true_state = oracle.gated_delta_rule(**case.inputs, output_final_state=True)
        assert lb.compare(out, true_out).rel_l2_error < BF16_ROUNDING, case.label
        # A chunk's decays are differences of running sums of g, which lose bits as those grow.
        limit = FP32_ERROR * (1 + 2 * abs(case.inputs["g"]).max())
        assert lb.compare(state, true_state).rel_l2_error < limit, case.label


@pytest.mark.parametrize("method", ["substitution", "doubling", "torch"])
def test_the_inverse_is_as_accurate_as_fp32_allows(rule_cases, method):
    for l in l_matrices(rule_cases):
        assert abs(l).max() > 0.01
        comparison = lb.compare(lb.tri_inverse(l, method=method), oracle.tri_inverse(l))
        assert comparison.rel_l2_error < FP32_ERROR


@pytest.mark.gpu
def test_the_rule_and_the_inverse_have_eagers_bits(rule_cases):
    for case in rule_cases:
        inputs = cases.to_torch(case.inputs, "cuda")
        expected = run_rule("eager", inputs)
        lb.assert_bit_equal(run_rule("ours", inputs), expected, name=f"{case.label}, kernel")
        lb.assert_bit_equal(run_rule("ours", case.inputs), expected, name=f"{case.label}, twin")
    for l in l_matrices(rule_cases):
        on_gpu = torch.from_numpy(l).cuda()
        lb.assert_bit_equal(lb.tri_inverse(on_gpu, method="torch"), eager_inverse(on_gpu))
