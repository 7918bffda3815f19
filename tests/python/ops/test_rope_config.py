"""Configs of every family and spelling are read as transformers reads them."""

import copy
import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

import hf_rotary
import lastbit as lb
from lastbit._ops.tables.call import rope_frequencies
from rope_configs import SPELLINGS

# One of each kind of row in families.json.
FOLDERS = [
    *("apertus", "cohere", "dbrx", "deepseek_v2", "deepseek_v4", "esm", "gemma3", "gemma4"),
    *("glm4v", "gpt_oss", "jetmoe", "mistral4", "moonshine", "qwen2_vl", "qwen3_5", "zamba2"),
]
# These have default sections that do not add up to their default heads.
MISFITS = {"glm4v_text", "glm4v_moe_text", "glm_image_text"}


def positions_for(module, length=40):
    """Short, so that two hosts' cos and sin agree to a few ULPs."""
    rows = np.random.default_rng(0).integers(0, length, (3, 2, 5))
    return torch.from_numpy(rows if hasattr(module, "mrope_section") else rows[0])


def assert_reads_like(module, configs):
    for layer_type in hf_rotary.layer_types(module):
        positions = positions_for(module)
        expected = hf_rotary.tables(module, positions, layer_type=layer_type)
        own = hf_rotary.inv_freq(module, layer_type)
        for config in configs:
            frequencies, _ = rope_frequencies(config, layer_type=layer_type)
            np.testing.assert_allclose(frequencies, own, rtol=2**-21, atol=0)
            tables = lb.rope_tables(config, positions, inv_freq=own, layer_type=layer_type)
            # The bits are a GPU's, and test_rope_tables.py holds them; here HF runs on the CPU.
            torch.testing.assert_close(tables, tuple(expected), rtol=0, atol=2**-21)


def check_folder(folder):
    checked = 0
    for model_type, (config_class, rotary_class) in hf_rotary.families(folder).items():
        extra = {"head_dim": 64, "partial_rotary_factor": 1.0} if model_type in MISFITS else {}
        config = config_class(**extra)
        try:
            lb.rope_tables(config, [0])
        except ValueError as error:
            if "a scheme of its own" in str(error):
                continue
        forms = [config, json.loads(config.to_json_string(use_diff=False))]
        if model_type != "zamba2":  # its head size has no default of its own
            forms.append({"model_type": model_type, **extra})
        assert_reads_like(rotary_class(config), forms)
        checked += 1
    return checked


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_family_s_defaults(folder):
    assert check_folder(folder) > 0


@pytest.mark.slow
def test_every_family_s_defaults():
    checked, failed = 0, {}
    for folder in hf_rotary.folders():
        try:
            checked += check_folder(folder)
        except Exception as error:
            failed[folder] = repr(error)[:300]
    print(f"{checked} model types")
    assert not failed
    assert checked >= 160


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_as_a_dict_an_object_and_a_file(name, tmp_path):
    fields = SPELLINGS[name]
    before = copy.deepcopy(fields)
    config, module = hf_rotary.build(fields)
    (tmp_path / "config.json").write_text(json.dumps(fields))
    config.save_pretrained(tmp_path / "saved")
    assert_reads_like(module, [fields, config, tmp_path, str(tmp_path / "saved" / "config.json")])
    assert fields == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding, tmp_path):
    fields = SPELLINGS["llama3"]
    text = json.dumps(fields, indent=2).replace("8192", "8192.0").replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    lb.assert_bit_equal(rope_frequencies(tmp_path)[0], rope_frequencies(fields)[0])


LINEAR = {"rope_type": "linear", "factor": 2.0}
STRAY_KEYS = [
    {"rope_theta": 777.0},
    {"rotary_emb_base": 555.0, "rotary_pct": 0.5},
    {"n_embd": 768, "n_head": 8},
    {"head_dim": 48},
    {"head_dim": None},
    {"qk_rope_head_dim": 24},
    {"partial_rotary_factor": 0.5, "rope_scaling": LINEAR},
    {"rope_parameters": {}},
    {"rope_parameters": {"rope_theta": 777.0}},
    {"rope_scaling": {"rope_type": "dynamic", "factor": 1.0, "alpha": 1000.0}},
    {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "truncate": None}},
    {"swa_rope_theta": 333.0, "rope_local_base_freq": 444.0},
]


def check_stray_keys(model_type):
    """The tables are HF's, or else a message names a key that the config has."""
    compared = 0
    for keys in STRAY_KEYS:
        fields = {"model_type": model_type, **keys}
        try:
            _, module = hf_rotary.build(fields)
        except Exception:
            continue  # transformers refuses it
        for layer_type in hf_rotary.layer_types(module):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                found, _ = rope_frequencies(fields, layer_type=layer_type)
            own = hf_rotary.inv_freq(module, layer_type)
            if found.shape != own.shape or not np.allclose(found, own, rtol=2**-20, atol=0):
                # 5.17 refuses Gemma 3's flat rope_parameters, and 5.27 ignores them.
                flat = model_type == "gemma3_text" and "rope_parameters" in keys
                wanted = "rope_parameters: got one set" if flat else "qk_rope_head_dim"
                assert any(wanted in str(x.message) for x in caught), fields
            compared += 1
    assert compared


@pytest.mark.parametrize(
    "model_type",
    ["llama", "gpt_neox", "gpt_oss", "deepseek_v3", "deepseek_v4", "gemma3_text", "esm"],
)
def test_a_key_counts_only_if_the_family_reads_it(model_type):
    check_stray_keys(model_type)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"model_type": "gpt_neox", "rope_theta": 777.0}, "rope_theta: ignored"),
        ({"model_type": "deepseek_v3", "head_dim": 128}, "qk_rope_head_dim: taken"),
        ({"model_type": "mine", "head_dim": 8, "rope_theta": 1e4}, "model_type: got 'mine'"),
        ({"head_dim": 8}, "rope_theta: missing"),
        ({"head_dim": 8, "rope_theta": 1e6, "rope_ratio": 500}, "rope_ratio: not read"),
        ({"head_dim": 8, "rope_theta": 1e6, "swa_rope_theta": 1e4}, "swa_rope_theta: not read"),
        ({"model_type": "glm4_moe_lite", "qk_rope_head_dim": None}, "qk_rope_head_dim: got null"),
        ({"model_type": "phi", "partial_rotary_factor": None}, "partial_rotary_factor: got null"),
        ({"model_type": "step3p5", "partial_rotary_factor": 0.5}, "partial_rotary_factor: "),
        (
            {"head_dim": 9, "rope_parameters": {"rope_type": "proportional", "rope_theta": 1e6}},
            "head_dim: got 9",
        ),
        (
            hf_rotary.build({"model_type": "mistral4", "rope_scaling": LINEAR})[0],
            "qk_rope_head_dim: taken",
        ),
    ],
)
def test_a_guess_is_a_warning_that_names_the_key(config, key):
    with pytest.warns(UserWarning, match=key) as caught:
        lb.rope_tables(config, [1])
    assert [x.filename for x in caught] == [__file__]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("keys", "thetas"),
    [
        ({"rope_local_base_freq": 100}, {"full_attention": 5e6, "sliding_attention": 100}),
        ({"compress_rope_theta": 100}, {"main": 5e6, "compress": 100}),
        (
            {"model_type": "mimo_v2_flash", "swa_rope_theta": 1e4, "partial_rotary_factor": 0.334},
            {"full_attention": 5e6, "sliding_attention": 1e4},
        ),
    ],
)
def test_a_layer_type_picks_its_own_theta(keys, thetas):
    for layer_type, theta in thetas.items():
        found, _ = rope_frequencies(
            {"head_dim": 192, "rope_theta": 5e6, **keys}, layer_type=layer_type
        )
        assert found[len(found) // 2] == pytest.approx(theta**-0.5)


def test_a_family_of_the_newest_release_has_its_own_order_of_axes():
    _, sin = lb.rope_tables({"model_type": "qwen4_text"}, np.array([0, 1, 0]).reshape(3, 1, 1))
    assert (sin[0, 0, :5] != 0).tolist() == [False, True, False, False, True]


def test_gptj_names_its_width():
    from transformers.models.gptj.modeling_gptj import create_sinusoidal_positions

    config = {"model_type": "gptj", "n_embd": 4096, "n_head": 16, "rotary_dim": 64}
    cos, sin = lb.rope_tables(config, torch.arange(8))
    torch.testing.assert_close(torch.cat([sin, cos], 1), create_sinusoidal_positions(8, 64))


def test_an_unknown_model_is_taken_at_its_word():
    rope = {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    positions = np.array([1, 0, 0]).reshape(3, 1, 1)
    for interleaved, turned in ((False, [1, 1, 0, 0]), (True, [1, 0, 0, 1])):
        parameters = {**rope, "mrope_interleaved": interleaved}
        config = {
            "model_type": "mine",
            "head_dim": 16,
            "rope_theta": 1e4,
            "rope_parameters": parameters,
        }
        _, sin = lb.rope_tables(config, positions, layout="pair")
        assert (sin.ravel() != 0).tolist() == turned


def test_neither_torch_nor_transformers_is_imported():
    code = (
        "import sys, lastbit as lb\n"
        f"lb.rope_tables({SPELLINGS['gemma3']!r}, [0], 'bfloat16', layer_type='full_attention')\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def scaled(**parameters):
    return {"head_dim": 8, "max_position_embeddings": 64, "rope_scaling": parameters}


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        (scaled(type="ntk-by-parts"), ValueError, "rope_type: got 'ntk-by-parts', wanted one of"),
        (scaled(type=["linear"]), ValueError, "rope_type: got"),
        (scaled(type="linear"), ValueError, "factor: got nothing"),
        (scaled(type="linear", factor="2"), TypeError, "factor: got '2', wanted a number"),
        (scaled(type="linear", factor=0), ValueError, "factor: got 0, wanted a positive"),
        (scaled(type="linear", factor=10**400), ValueError, "factor: got 1000"),
        (scaled(type="yarn", truncate="false"), TypeError, "truncate: got 'false'"),
        (scaled(type="su", short_factor=[1], long_factor=[1]), ValueError, "short_factor: got 1 "),
        (scaled(type="longrope"), TypeError, "short_factor: got None, wanted a list"),
        (scaled(rope_theta=float("nan")), ValueError, "rope_theta: got nan"),
        ({"head_dim": 8, "rope_theta": None}, ValueError, "rope_theta: got nothing or null"),
        (scaled(rope_theta=None), ValueError, "rope_theta: got nothing or null"),
        (scaled(rope_theta=-1), ValueError, "rope_theta: got -1"),
        (scaled(partial_rotary_factor=2), ValueError, "partial_rotary_factor: got 2"),
        ({"head_dim": 8, "rope_scaling": "linear"}, TypeError, "rope_scaling: got 'linear'"),
        ({"head_dim": 2048}, ValueError, "rotary width: got 2048, wanted 1 to 1024"),
        ({"head_dim": 8.5}, ValueError, "head_dim: got 8.5"),
        ({"hidden_size": 8, "num_attention_heads": 0}, ValueError, "num_attention_heads: got 0"),
        ({}, ValueError, "head_dim: got nothing"),
        ({"model_type": "bert", "head_dim": 8}, ValueError, "'bert' and no rope_theta"),
        ({"model_type": "ernie4_5_vl_moe"}, ValueError, "a scheme of its own"),
        ({"model_type": "pixtral", "rope_theta": 1e4}, ValueError, "a scheme of its own"),
        ({"model_type": "gemma3"}, ValueError, "layer_type: got None, wanted one of 'full_att"),
        ({"model_type": "laguna", **scaled(type="yarn")}, ValueError, "a set for each layer type"),
        ({"head_dim": 8, "layer_rope_theta": [1e4, 1e6]}, ValueError, "layer_rope_theta: got"),
        (None, TypeError, "config: got NoneType, wanted an HF config"),
        ("Qwen/Qwen3.5-4B", FileNotFoundError, "Qwen3.5-4B, which does not exist"),
    ],
)
@pytest.mark.filterwarnings("ignore:rope_theta")
def test_a_bad_config_is_named(config, error, message):
    with pytest.raises(error, match=message):
        lb.rope_tables(config, [0, 1])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"head_dim": 8,}', "line 1 column 1[56]"),
        (b"", "wanted valid JSON"),
        (b"\x89\xff\xfe", "wanted valid JSON"),
        (b"[8]", "got a list in"),
        (b" " * (17 << 20), "over 16 MiB"),
    ],
    ids=["comma", "empty", "binary", "list", "huge"],
)
def test_a_bad_file_is_named(data, message, tmp_path):
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        lb.rope_tables(tmp_path, [0])
