"""The checker on real kernels: eager, ONNX Runtime, MLX and ggml; Liger and FLA on a GPU."""

import sys

import pytest
import torch

import lastbit as lb
from lastbit.checker import adapters
from lastbit.checker._kernel import ThisProcess

EAGER = [
    ("rope", adapters.hf_rope),
    ("rope_tables", adapters.hf_rope_tables),
    ("gated_delta_rule", adapters.hf_chunk_gated_delta_rule),
    ("gated_delta_rule", adapters.hf_recurrent_gated_delta_rule),
    ("tri_inverse", adapters.hf_tri_inverse),
]
QUIET = {"save_to": False, "progress": False}


@pytest.mark.parametrize(("op", "fn"), EAGER)
def test_eager_is_sound_on_a_cpu(op, fn):
    verdict = lb.check(op, fn, dtypes="bfloat16", quick=op == "gated_delta_rule", **QUIET)
    verdict.assert_ok()
    if op == "rope":
        assert verdict.recipes == ("step",)
    if op == "gated_delta_rule":
        assert verdict.precision == {"bfloat16": "float32"}
        assert "silently ignores" in verdict.not_tested["packing"]


def test_eager_fails_when_it_is_said_to_pack():
    fn = adapters.hf_chunk_gated_delta_rule
    options = {"dtypes": "bfloat16", "supports": "packing", "quick": True}
    verdict = lb.check("gated_delta_rule", fn, **options, **QUIET)
    assert "packing" in [finding.name for finding in verdict.findings]


@pytest.mark.parametrize(
    "name", [name for name in adapters.__all__ if name.startswith(("onnx", "mlx", "ggml", "vllm"))]
)
def test_other_back_ends_are_sound_under_their_declarations(name):
    fn = getattr(adapters, name)
    try:
        op = ThisProcess(fn).description.op
    except ImportError as error:
        pytest.skip(str(error))
    verdict = lb.check(op, name, quick=True, **QUIET)
    if name == "ggml_rope":  # its last pairs never turn under interleaved M-RoPE
        assert all("never turn" in finding.evidence for finding in verdict.findings)
        lacks = (*ThisProcess(fn).description.declaration["lacks"], "mrope_interleaved")
        verdict = lb.check(op, name, quick=True, lacks=lacks, **QUIET)
    verdict.assert_ok()


def test_a_missing_library_is_bad_usage_and_no_failure(monkeypatch):
    monkeypatch.setenv("LASTBIT_GGML", "absent/libggml-cpu.so")
    with pytest.raises(ImportError, match="set LASTBIT_GGML"):
        lb.check("tri_inverse", "ggml_solve_tri")


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "fn"), EAGER)
def test_eager_is_sound_on_a_gpu(op, fn):
    exact = op in ("rope", "gated_delta_rule")
    quick = fn is adapters.hf_recurrent_gated_delta_rule  # its loop over tokens takes minutes
    lb.check(op, fn, device="cuda", exact=exact, quick=quick, **QUIET).assert_ok()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "fn", "package"),
    [
        ("rope", adapters.compiled_rope, "triton"),
        ("rope", adapters.liger_rope, "liger_kernel"),
        ("gated_delta_rule", adapters.fla_chunk_gated_delta_rule, "fla"),
        ("gated_delta_rule", adapters.fla_recurrent_gated_delta_rule, "fla"),
        ("tri_inverse", adapters.fla_solve_tril, "fla"),
        ("gated_rms_norm", adapters.fla_gated_rms_norm, "fla"),
        ("gated_delta_rule", adapters.fla_chunk_kda, "fla"),
        ("gated_delta_rule", adapters.fla_recurrent_kda, "fla"),
    ],
)
def test_peers_are_sound(op, fn, package, monkeypatch):
    monkeypatch.delitem(sys.modules, "fla")  # conftest.py hides it
    pytest.importorskip(package)
    lb.check(op, fn, device="cuda", **QUIET).assert_ok()


@pytest.mark.gpu
@pytest.mark.slow
def test_offsets_of_32_bits_are_found_at_full_size():
    def wrapping(q, k, cos, sin):
        rows = torch.arange(len(q), device=q.device)
        return adapters.hf_rope(q[rows % (2**31 // q[0].numel())], k, cos, sin)

    options = {"device": "cuda", "dtypes": "bfloat16", "supports": "large_offsets"} | QUIET
    lb.check("rope", adapters.hf_rope, **options).assert_ok()
    assert [f.name for f in lb.check("rope", wrapping, **options).findings] == ["32-bit offsets"]
