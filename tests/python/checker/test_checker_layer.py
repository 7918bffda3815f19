"""The rest of a layer, and the rule as servers call it, by each way into the checker."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import lastbit as lb
from lastbit._cli import main
from lastbit.checker import _layouts
from zoo import layer

QUIET = {"save_to": False, "progress": False, "quick": True}
SERVER = {
    "sizes": [(8, 4)],
    "conventions": {"gate": "raw", "state_layout": "vk", "padding_slot": 0},
    "supports": ("channel_gates", "state_pool", "token_states"),
    "lacks": "l2norm",
}
CONV = {"supports": ("bias", "state", "state_pool", "packing", "empty_sequences")}

slow = partial(pytest.param, marks=pytest.mark.slow)


def conv(x, weight, state=None, **options):
    if state is None:
        return lb.causal_conv1d(x, weight, **options)
    return lb.causal_conv1d_update(x, state, weight, **options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("op", "fn", "supports"),
    [
        ("gdn_gates", lb.gdn_gates, ["float32_parameters"]),
        ("gdn_gates", partial(lb.gdn_gates, softplus="log"), ["channel_gates"]),
        ("causal_conv1d", conv, CONV["supports"]),
        ("gated_rms_norm", lb.gated_rms_norm, ["eps", "float32_weights"]),
        ("norm_rope", lb.norm_rope, ["eps", "partial_width"]),
        ("rope_positions", lb.rope_positions, ["yarn", "shared_positions"]),
    ],
)
def test_lastbits_own_ops_pass_with_their_gradients(op, fn, supports, device):
    dtypes = "bfloat16" if device == "cpu" else None
    verdict = lb.check(op, fn, dtypes=dtypes, supports=supports, exact=True, device=device, **QUIET)
    verdict.assert_ok()
    assert any(row.output.startswith("grad_") for row in verdict.accuracy)


def test_other_bits_with_a_bias_are_not_eagers():
    def late_bias(x, weight, bias=None):
        return conv(x, weight) if bias is None else layer.conv()(x, weight, bias)

    verdict = lb.check("causal_conv1d", late_bias, dtypes="bfloat16", exact=True, **QUIET)
    assert [finding.name for finding in verdict.findings] == ["bits differ"]


@pytest.mark.parametrize(
    ("op", "fn", "pool"),
    [
        ("causal_conv1d", conv, "state"),
        ("gated_delta_rule", lb.recurrent_gated_delta_rule, "initial_state"),
    ],
)
def test_an_offset_into_a_large_pool_that_wraps_is_found(op, fn, pool, monkeypatch):
    monkeypatch.setattr(_layouts, "FAR", 2**20)

    def wrapping(*arrays, state_indices=None, **options):
        if state_indices is not None:
            wrapped = state_indices % (2**20 // options[pool][0].size)
            options["state_indices"] = np.where(state_indices < 0, state_indices, wrapped)
        return fn(*arrays, **options)

    options = {"sizes": 16, "dtypes": "float32", "arrays": "numpy"} | QUIET
    lb.check(op, wrapping, supports="state_pool", **options).assert_ok()
    options["supports"] = ("state_pool", "large_offsets")
    lb.check(op, fn, **options).assert_ok()
    assert [x.name for x in lb.check(op, wrapping, **options).findings] == ["32-bit offsets"]


def test_a_slot_that_is_cut_to_8_bits_is_found():
    def narrow(x, weight, state=None, state_indices=None):
        if state_indices is not None:
            state_indices = state_indices.where(state_indices < 0, state_indices % 256)
        return layer.conv()(x, weight, state=state, state_indices=state_indices)

    assert lb.check("causal_conv1d", narrow, dtypes="bfloat16", **QUIET).exit_code == 1


def test_a_config_gives_the_convolutions_channels():
    sizes = {"key_head_dim": 32, "value_head_dim": 64, "num_key_heads": 2, "num_value_heads": 4}
    config = {f"linear_{name}": n for name, n in sizes.items()} | {"dtype": "float32"}
    verdict = lb.check("causal_conv1d", conv, like=config, **QUIET)
    verdict.assert_ok()
    assert verdict.coverage.largest["channels"] == 384


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("layer") / "liblayer.so"
    source = Path(__file__).with_name("layer.c")
    flags = ["-O1", f"-I{lb.get_include()}", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, source, "-lm", "-o", path], check=True)
    return path


@pytest.mark.parametrize(
    ("op", "options"),
    [
        *((op, {"sizes": 16}) for op in ("rope_positions", "norm_rope", "gated_rms_norm")),
        ("gdn_gates", {}),
        ("causal_conv1d", CONV),
        ("gated_delta_rule", SERVER),
    ],
)
def test_they_can_be_written_in_c(library, op, options):
    lb.check(op, f"{library}:my_{op}", dtypes="float32", **options, **QUIET).assert_ok()


@pytest.mark.parametrize(
    ("op", "flags", "spoiled"),
    [
        ("gdn_gates", "--supports channel_gates,gradients --sizes 4", "grad_A_log"),
        ("causal_conv1d", "--supports state,state_pool,packing,gradients --sizes 8", "final_state"),
        ("gated_rms_norm", "--supports gradients --sizes 8 --heads 2", "grad_weight"),
        slow("norm_rope", "--supports gradients --sizes 8 --heads 2", "grad_k"),
        slow("rope_positions", "--supports gradients,yarn --sizes 8 --heads 2", "q_out"),
        slow(
            "gated_delta_rule",
            "--supports channel_gates,state_pool,token_states --sizes 8 --heads 2 "
            "--convention gate=raw --convention state_dtype=bfloat16",
            "final_state",
        ),
    ],
)
def test_they_are_checked_through_files_with_no_torch(
    op, flags, spoiled, tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.chdir(tmp_path)
    export = ["cases", "export", op, "cases", "--quick", "--dtypes", "bfloat16"]
    assert main([*export, *flags.split()]) == 0
    verify = ["cases", "verify", "cases", "cases/oracle", "--json", "verdict.json"]
    assert main(verify) == 0, capsys.readouterr().out
    for path in Path("cases/oracle").iterdir():
        results = safetensors.numpy.load_file(path)
        if spoiled in results:
            safetensors.numpy.save_file(results | {spoiled: 1.1 * results[spoiled]}, path)
    assert main(verify) == 1
    assert spoiled in json.loads(Path("verdict.json").read_text())["findings"][0]["evidence"]
