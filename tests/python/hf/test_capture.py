import copy
import sys
import threading
from functools import partial

import pytest
import torch
import transformers

import lastbit as lb
from lastbit.checker import replay
from lastbit.studies._shared import inputs_of

IDS = torch.arange(70)[None] % 50


def hybrid():
    torch.manual_seed(0)
    config = transformers.Qwen3NextConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=3,
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        mlp_only_layers=[0, 1, 2],
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
    )
    return transformers.Qwen3NextForCausalLM(config).to(torch.bfloat16).eval()


@pytest.fixture
def model():
    with torch.no_grad():
        yield hybrid()


def everything_replaceable(model):
    layers = list(model.modules())
    hooks = [len(x._forward_hooks) + len(x._forward_pre_hooks) for x in layers]
    spaces = [vars(sys.modules[type(model).__module__]), *map(vars, layers)]
    return hooks, [{name: x for name, x in space.items() if callable(x)} for space in spaces]


def test_every_layer_is_saved_and_the_model_is_left_as_it_was(model, tmp_path):
    expected = model(IDS).logits
    before = everything_replaceable(model)
    generator = torch.get_rng_state()
    with lb.capture(model, tmp_path) as paths:
        lb.assert_bit_equal(model(IDS).logits, expected)
    assert torch.equal(torch.get_rng_state(), generator)
    assert [(case.label, case.op) for case in map(lb.cases.load, paths)] == [
        ("model.layers.0.linear_attn", "gated_delta_rule"),
        ("model.layers.1.self_attn", "rope"),
        ("model.layers.2.linear_attn", "gated_delta_rule"),
    ]
    assert sorted(tmp_path.iterdir()) == sorted(paths)
    assert everything_replaceable(model) == before


def test_the_saved_inputs_give_what_the_layers_computed(model, tmp_path):
    seen = []
    model.model.layers[0].linear_attn.norm.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    with lb.capture(model, tmp_path) as paths:
        cache = model(IDS).past_key_values
    rule, rope, _ = (lb.cases.load(path).inputs for path in paths)
    keys = cache.key_cache[1] if hasattr(cache, "key_cache") else cache.layers[1].keys
    lb.assert_bit_equal(lb.rope(**rope)[1], keys)
    out, _ = lb.oracle.gated_delta_rule(**rule)
    assert lb.compare(seen[0].reshape(out.shape), out).rel_l2_error < 2**-7


def small(family, **options):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=64, pad_token_id=0, **sizes, **heads, **options
    )
    return transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()


@pytest.mark.parametrize(
    ("family", "options", "recipe"),
    [
        ("llama", {}, {}),
        ("olmo2", {}, {"rounding": "wide"}),
        ("glm", {}, {"pairing": "adjacent", "table": "pair", "halved": True}),
        ("gpt_oss", {"num_local_experts": 4, "layer_types": ["full_attention"]}, {"table": "pair"}),
    ],
)
def test_a_rope_case_carries_the_recipe_of_its_model(family, options, recipe, tmp_path):
    model = small(family, **options)
    with torch.no_grad(), lb.capture(model, tmp_path) as paths:
        keys = model(IDS).past_key_values.layers[0].keys
    [case] = map(lb.cases.load, paths)
    assert case.notes["recipe"] == recipe
    lb.assert_bit_equal(lb.rope(**inputs_of("rope", case))[1], keys)
    assert f"recipe ({recipe.get('rounding', 'step')})" in lb.studies.rope_rounding(case).finding


def captured(model, folder):
    with torch.no_grad(), lb.capture(model, folder) as paths:
        model(IDS)
    return paths[0]


@pytest.mark.parametrize(
    ("family", "options", "conventions"),
    [
        ("glm", {}, {"pairing": "adjacent", "table": "first_half"}),
        ("gpt_oss", {"num_local_experts": 4, "layer_types": ["full_attention"]}, {"table": "pair"}),
        ("nanochat", {}, {"negate_sin": True}),
    ],
)
def test_the_checker_holds_a_case_to_the_conventions_of_its_model(
    family, options, conventions, tmp_path
):
    model = small(family, **options)
    path, own = captured(model, tmp_path), sys.modules[type(model).__module__].apply_rotary_pos_emb
    with pytest.raises(ValueError, match=rf"cases\[0\]: .* the conventions {conventions}"):
        lb.check("rope", lb.rope, cases=path)
    with pytest.raises(ValueError, match=r"case: got one that rotates with .* beside a kernel"):
        lb.studies.rope_rounding(lb.cases.load(path), kernel=lb.rope)
    replay(path, own, conventions=conventions, exact=True).assert_ok()
    assert not replay(path, lb.rope, conventions=conventions).ok


def test_other_table_layouts_that_give_the_results_of_the_model_are_served(tmp_path):
    replay(
        captured(small("llama"), tmp_path), lb.rope, conventions={"table": "first_half"}
    ).assert_ok()
    declared = {"pairing": "adjacent", "table": "pair"}
    path = captured(small("glm"), tmp_path)
    replay(path, partial(lb.rope, **declared), conventions=declared, exact=True).assert_ok()


def test_exact_never_stands_for_other_bits_than_those_of_the_model(tmp_path):
    path = captured(small("olmo2"), tmp_path)
    with pytest.raises(ValueError, match=r"a model with \{'rounding': 'wide'\}, wanted exact="):
        replay(path, lb.rope, exact=True)
    replay(path, partial(lb.rope, rounding="wide"), exact="wide").assert_ok()


@pytest.mark.parametrize("form", ["one tensor", "no batch axis", "tables alone without it"])
def test_a_kernel_is_run_on_the_other_forms_that_models_call(form):
    inputs = lb.cases.rope(tokens=9, unsqueeze_dim=2 if form == "no batch axis" else 1)
    inputs |= {
        "one tensor": {"k": None},
        "no batch axis": {x: inputs[x][0] for x in ("q", "k", "cos", "sin")} | {"unsqueeze_dim": 1},
        "tables alone without it": {x: inputs[x][0] for x in ("cos", "sin")} | {"unsqueeze_dim": 0},
    }[form]
    case = lb.cases.Case("rope", form, inputs, {"recipe": {}})
    replay(case, lb.rope, exact=True).assert_ok()
    assert not replay(case, partial(lb.rope, negate_sin=True)).ok
    assert "very bits of step." in lb.studies.rope_rounding(case, kernel=lb.rope).finding


def test_a_captured_rule_reaches_a_kernel_in_its_own_conventions(model, tmp_path):
    def kernel(q, k, v, g, initial_state, **options):
        out, state = lb.gated_delta_rule(
            q, k, v, g.log(), initial_state=initial_state.mT, **options
        )
        return out, state.mT

    with lb.capture(model, tmp_path, calls=2) as paths:
        model.generate(IDS, max_new_tokens=2, min_new_tokens=2, do_sample=False)
    seen = []
    verdict = replay(
        paths[3],
        lambda *x, **options: seen.append(options["initial_state"]) or kernel(*x, **options),
        conventions={"gate": "multiplier", "state_layout": "vk"},
    )
    verdict.assert_ok()
    lb.assert_bit_equal(seen[0].mT, lb.cases.load(paths[3]).inputs["initial_state"])


def test_a_rope_of_no_known_recipe_is_saved_but_not_studied(tmp_path, monkeypatch):
    model = small("llama")
    modeling = sys.modules[type(model).__module__]
    monkeypatch.setattr(modeling, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q * 2, k * 3))
    with lb.capture(model, tmp_path) as paths:
        model(IDS)
    with pytest.raises(ValueError, match="a RoPE that no recipe matches"):
        lb.studies.rope_rounding(lb.cases.load(paths[0]))
    with pytest.raises(ValueError, match="a RoPE that no recipe matches"):
        lb.check("rope", lb.rope, cases=paths)


def test_a_patched_model_is_captured_too(model, tmp_path):
    pytest.importorskip("transformers", minversion="5.17")  # earlier, a patched rule is refused
    with lb.patch(model) as patch, lb.capture(model, tmp_path) as paths:
        model(IDS)
    assert (len(paths), patch.calls["rope"]) == (3, 1)


def test_decode_steps_are_saved_with_the_state_that_they_started_from(model, tmp_path):
    with lb.capture(model, tmp_path, calls=2) as paths:
        model.generate(IDS, max_new_tokens=4, min_new_tokens=4, do_sample=False)
    assert len(paths) == 6
    prefill, step = lb.cases.load(paths[0]), lb.cases.load(paths[3])
    assert step.label == "model.layers.0.linear_attn, call 1"
    assert step.inputs["q"].shape[1] == 1
    _, state = lb.oracle.gated_delta_rule(**prefill.inputs, output_final_state=True)
    assert lb.compare(step.inputs["initial_state"], state).rel_l2_error < 2**-7


def test_other_models_are_not_recorded(model, tmp_path):
    other = hybrid()

    def run_the_other_meanwhile(*_):
        thread = threading.Thread(target=other, args=(IDS[:, :3],))
        thread.start()
        thread.join()

    with lb.capture(model, tmp_path) as paths:
        other(IDS)
        copy.deepcopy(model)(IDS)
        assert paths == []
        model.model.layers[1].self_attn.q_proj.register_forward_hook(run_the_other_meanwhile)
        model(IDS)
    assert [70 in lb.cases.load(path).inputs["q"].shape for path in paths] == [True] * 3


def apply_rotary_pos_emb(q, k, cos, sin):
    return lb.rope(q, k, cos, sin)


class Nested(torch.nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.inner = inner

    def forward(self, *inputs):
        if self.inner:
            self.inner(*inputs)
        return apply_rotary_pos_emb(*inputs)


def test_a_layer_is_still_recorded_after_one_that_it_holds(tmp_path):
    model = Nested(Nested())
    *inputs, _ = lb.cases.to_torch(lb.cases.rope(tokens=5)).values()
    with lb.capture(model, tmp_path) as paths:
        model(*inputs)
    assert [lb.cases.load(path).label for path in paths] == ["inner", "Nested"]


def test_an_error_in_the_block_undoes_it_too(model, tmp_path):
    before = everything_replaceable(model)
    with pytest.raises(KeyboardInterrupt), lb.capture(model, tmp_path):
        raise KeyboardInterrupt
    assert everything_replaceable(model) == before


def test_gradients_are_unchanged(tmp_path):
    plain, captured = hybrid(), hybrid()
    plain(IDS, labels=IDS).loss.backward()
    with lb.capture(captured, tmp_path):
        captured(IDS, labels=IDS).loss.backward()
    for ours, theirs in zip(captured.parameters(), plain.parameters(), strict=True):
        lb.assert_bit_equal(ours.grad, theirs.grad)


def test_capturing_nothing_is_never_silent(model, tmp_path):
    with pytest.warns(UserWarning, match="saved nothing"), lb.capture(model, tmp_path):
        pass
    for bad, calls, error, message in [
        (torch.nn.Linear(2, 2), 1, ValueError, "model: got a Linear, wanted one with a layer"),
        ("gpt2", 1, TypeError, "model: got str"),
        (model, 0, ValueError, "calls: got 0"),
    ]:
        with pytest.raises(error, match=message), lb.capture(bad, tmp_path, calls=calls):
            pass
    (file := tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"directory: got .*file, wanted a"), lb.capture(model, file):
        pass
