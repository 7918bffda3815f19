"""`lastbit check`, and `lastbit cases` with a back end that knows only the documented format."""

import json
import shutil
import sys

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import lastbit as lb
from lastbit._cli import main
from lastbit.checker import export_cases, verify_cases
from zoo import gdn, inverse, rope, tables

KERNELS = """
import torch

def right(l):
    print("chatter")
    return torch.linalg.inv(torch.eye(l.shape[-1]) + l)

def wrong(l):
    return right(-l)

def nameless(*arrays): ...
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "my_kernels.py").write_text(KERNELS)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_check_prints_json_and_nothing_else(project, capsys):
    assert main(["check", "my_kernels:right", "--dtypes", "float32", "--json", "-"]) == 0
    assert json.loads(capsys.readouterr().out)["op"] == "tri_inverse"
    assert not (project / "lastbit-failures").exists()


@pytest.mark.slow
def test_check_fails_saves_and_replays(project, capsys):
    assert main(["check", "my_kernels.py:wrong", "--dtypes", "float32", "--json", "v.json"]) == 1
    assert "convention: sign" in capsys.readouterr().out
    (finding,) = json.loads((project / "v.json").read_text())["findings"]
    assert main(["check", "my_kernels:wrong", "--replay", finding["path"]]) == 1
    assert main(["check", "my_kernels:right", "--replay", finding["path"]]) == 0
    replaying = ["check", "my_kernels:wrong", "--replay", finding["path"]]
    assert main([*replaying, "--op", "rope"]) == 2
    assert main([*replaying, "--op", "tri_inverse", "--save-to", "again"]) == 1
    assert len(list((project / "again").iterdir())) == 1
    options = ["--dtypes", "float32", "--sizes", "16,32", "--convention", "sign=minus"]
    assert main(["check", "my_kernels:wrong", *options]) == 0


@pytest.mark.parametrize("flag", ["--case", "--cases"])
def test_cases_come_as_files_or_folders_under_either_spelling(project, flag):
    for name in ("layer10", "layer2"):
        case = lb.cases.tri_inverse(count=1, size=16)
        lb.cases.save(project / "mine" / f"{name}.safetensors", "tri_inverse", case, label=name)
    (project / "mine" / "._layer2.safetensors").write_bytes(b"what macOS adds")
    options = ["--dtypes", "float32", "--sizes", "16", flag, "mine"]
    assert main(["cases", "export", "tri_inverse", "cases", *options]) == 0
    names = [x["name"] for x in json.loads((project / "cases/manifest.json").read_text())["cases"]]
    assert names[-2:] == ["user-0-layer2", "user-1-layer10"]


OWN_OP = """
import torch, lastbit
print("chatter")
def double(x): return 2 * x
def triple(x): return 3 * x
DOUBLE = lastbit.checker.define("double", double, lambda tokens: {"x": torch.randn(tokens, 8)})
"""


def test_the_commands_take_an_op_of_the_users_own(project, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (project / "own.py").write_text(OWN_OP)
    options = ["--dtypes", "float32", "--quick"]
    assert main(["check", "own.py:triple", "--op", "own.py:DOUBLE", *options, "--json", "-"]) == 1
    assert "1.5" in json.loads(capsys.readouterr().out)["findings"][0]["evidence"]
    assert main(["cases", "export", "own.py:DOUBLE", "cases", *options]) == 0
    assert main(["cases", "verify", "cases", "cases/twin"]) == 2
    assert main(["cases", "verify", "cases", "cases/twin", "--op", "own.py:DOUBLE"]) == 0


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("gdn_gates", {}),
        ("gated_rms_norm", {"sizes": 16, "supports": "eps"}),
        ("norm_rope", {"sizes": 16}),
        ("rope_positions", {"sizes": 16, "supports": "yarn"}),
        ("causal_conv1d", {"sizes": 16, "supports": ("state", "state_pool", "packing")}),
    ],
)
def test_the_other_ops_of_a_layer_go_through_files(tmp_path, op, options):
    export_cases(op, tmp_path, dtypes="bfloat16", quick=True, exact=True, **options)
    verify_cases(tmp_path, tmp_path / "twin").assert_ok()


@pytest.mark.slow
def test_check_knows_the_adapters(project):
    assert main(["check", "hf_tri_inverse", "--dtypes", "float32"]) == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["my_kernels"], "wanted module:function"),
        (["absent:f"], "No module named 'absent'"),
        (["absent.py:f"], "No such file"),
        (["my_kernels:absent"], "has no attribute 'absent'"),
        (["my_kernels:torch"], "wanted a function"),
        (["my_kernels:nameless"], "--op: got none"),
        (["my_kernels:right", "--replay", "my_kernels.py"], "my_kernels.py: got a truncated"),
        (["my_kernels:right", "--save-to", "my_kernels.py"], "save_to: got the file"),
        (["my_kernels:right", "--case", "."], "got ., wanted a folder with .safetensors"),
        (["my_kernels:right", "--json", "."], "--json: got the folder ."),
        (["my_kernels:right", "--json", "my_kernels.py/v.json"], "wanted a writable folder"),
    ],
)
def test_bad_usage_is_named(project, capsys, words, message):
    assert main(["check", *words]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert printed.out == ""


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check my_kernels:right --prec float32", "unrecognized arguments: --prec"),
        ("cases export rope cases --stage", "unrecognized arguments: --stage"),
        ("report --kern k.py:f", "unrecognized arguments: --kern"),
        ("check my_kernels:right --recipe doubling --exact", "not allowed with argument --recipe"),
    ],
)
def test_flags_are_neither_guessed_nor_dropped(project, capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert message in capsys.readouterr().err


def test_stages_are_refused_for_an_op_that_has_none(tmp_path):
    with pytest.raises(ValueError, match="stages: got True, wanted False for rope"):
        export_cases("rope", tmp_path, stages=True)


def serve(folder, outputs, fn, npy=False):
    """A back end."""
    outputs.mkdir(exist_ok=True)
    manifest = json.loads((folder / "manifest.json").read_text())
    for case in manifest["cases"]:
        inputs = safetensors.torch.load_file(folder / case["files"]["inputs"]) | case["options"]
        if manifest["op"] == "gated_delta_rule":
            inputs.setdefault("output_final_state", True)
        if manifest["op"] == "rope_tables":
            inputs["dtype"] = getattr(torch, case["outputs"]["cos"]["dtype"])
        results = fn(**inputs)
        results = [results] if torch.is_tensor(results) else results
        results = {n: x.contiguous() for n, x in zip(case["outputs"], results, strict=False)}
        if not npy:
            safetensors.torch.save_file(results, outputs / f"{case['name']}.safetensors")
        for name, x in results.items() if npy else ():
            np.save(outputs / f"{case['name']}.{name}.npy", npy(x).numpy())
    return outputs


@pytest.mark.parametrize(
    ("op", "sound", "faulty", "options"),
    [
        ("rope", rope.eager, rope.neighbours, {"supports": "partial_width", "exact": True}),
        ("rope_tables", tables.kernel(), tables.kernel("ramp clamped"), {"supports": "yarn"}),
        ("tri_inverse", inverse.plain, inverse.kernel(inverse.squaring), {}),
        (
            "gated_delta_rule",
            gdn.packing(),
            gdn.packing("shared"),
            {"supports": "packing", "sizes": 32},
        ),
    ],
)
def test_files_give_the_verdict_of_a_call(tmp_path, op, sound, faulty, options):
    options = options | {"dtypes": "bfloat16", "quick": True, "progress": False}
    folder = export_cases(op, tmp_path / "cases", **options).parent
    verify_cases(folder, serve(folder, tmp_path / "sound", sound), progress=False).assert_ok()
    filed = verify_cases(folder, serve(folder, tmp_path / "faulty", faulty), save_to=False)
    called = lb.check(op, faulty, save_to=False, **options)
    assert filed.exit_code == 1
    assert [f.name for f in filed.findings] == [f.name for f in called.findings]
    assert "inputs left alone" in filed.not_tested


def test_the_answers_and_stages_are_those_of_the_oracle_and_the_twin(tmp_path):
    folder = tmp_path / "cases"
    options = ["--dtypes", "bfloat16", "--sizes", "64", "--exact", "--stages", "--quick"]
    assert main(["cases", "export", "gated_delta_rule", str(folder), *options]) == 0
    inputs = lb.cases.load(folder / "inputs/calm-bfloat16.safetensors").inputs
    oracle, twin, stages = (
        safetensors.numpy.load_file(folder / kind / "calm-bfloat16.safetensors")
        for kind in ("oracle", "twin", "stages")
    )
    lb.assert_bit_equal(oracle["out"], lb.oracle.gated_delta_rule(**inputs)[0])
    lb.assert_bit_equal(twin["out"], lb.chunk_gated_delta_rule(**inputs)[0])
    lb.assert_bit_equal(stages["twin.state"][-1], twin["final_state"][-1])
    assert 0 < lb.compare(stages["twin.u"], stages["oracle.u"]).rel_l2_error < 1e-5
    assert main(["cases", "verify", str(folder), str(folder / "twin")]) == 0


def test_an_exported_case_is_replayed_in_the_conventions_that_it_was_written_in(tmp_path):
    options = {"dtypes": "float32", "sizes": 16, "conventions": {"sign": "minus"}}
    export_cases("tri_inverse", tmp_path, **options)
    path = tmp_path / "inputs/plain-float32.safetensors"
    lb.checker.replay(path, lambda l: inverse.plain(-l)).assert_ok()
    assert not lb.checker.replay(path, inverse.plain).ok


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    export_cases("tri_inverse", folder, dtypes="bfloat16", sizes=16, exact="substitution")
    return folder


@pytest.mark.parametrize("stored", [torch.Tensor.float, lambda x: x.view(torch.uint16)])
def test_bfloat16_in_npy_keeps_its_bits(exported, tmp_path, stored):
    verify_cases(exported, serve(exported, tmp_path, lb.tri_inverse, stored)).assert_ok()


def save(path, **tensors):
    safetensors.numpy.save_file(tensors, path)


def as_npy(path, length=None, damage=(b"", b"")):
    path.unlink()
    other = path.with_suffix(".inverse.npy")
    np.save(other, np.zeros((2, 16, 16), np.float32))
    other.write_bytes(other.read_bytes()[:length].replace(*damage, 1))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "no such file"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: as_npy(path, -1), "truncated"),
        (lambda path: as_npy(path, 0), "truncated"),
        (lambda path: as_npy(path, damage=(b"}", b" ")), "unreadable"),
        (lambda path: as_npy(path, damage=(b"'<f4'", b"[[1]]")), "unreadable"),
        (lambda path: save(path, x=np.zeros(1)), "wanted 'inverse' too"),
        (lambda path: save(path, inverse=np.zeros(1024)), "got the shape [1024], wanted [2, 16"),
        (lambda path: save(path, inverse=np.zeros((2, 16, 16), int)), "got int64"),
        (lambda path: path.with_suffix(".inverse.npy").touch(), "wanted one of the two"),
    ],
)
def test_a_bad_output_is_named_and_is_no_pass(exported, tmp_path, spoil, message):
    outputs = shutil.copytree(exported / "twin", tmp_path / "outputs")
    spoil(outputs / "plain-bfloat16.safetensors")
    verdict = verify_cases(exported, outputs)
    (finding,) = verdict.findings
    assert verdict.exit_code == 1
    assert str(outputs / "plain-bfloat16.") in finding.evidence
    assert message in finding.evidence


def test_a_repeated_case_shows_a_race(exported, tmp_path):
    outputs = shutil.copytree(exported / "twin", tmp_path / "outputs")
    x = safetensors.numpy.load_file(outputs / "again-bfloat16.safetensors")["inverse"]
    x.view(np.uint16)[0, 5, 0] ^= 1
    save(outputs / "again-bfloat16.safetensors", inverse=x)
    assert verify_cases(exported, outputs, save_to=False).findings[0].kind == "race"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "got version 2 of lastbit-cases"),
        ({"format": "other"}, "got the format 'other'"),
        ({"cases": []}, "damaged list of cases"),
        ({"cases": [{"name": "../up"}]}, "damaged list of cases"),
        ({"contract": None}, "got no 'contract'"),
    ],
)
def test_a_bad_manifest_is_refused(exported, tmp_path, change, message):
    manifest = json.loads((exported / "manifest.json").read_text()) | change
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=message):
        verify_cases(tmp_path, exported / "twin")


def test_a_manifest_is_read_as_an_editor_saves_it(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "cases")
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text(), encoding="utf-8-sig", newline="\r\n")
    verify_cases(folder, folder / "twin").assert_ok()
    with pytest.raises(NotADirectoryError, match=r"directory: got .*json, wanted a folder"):
        verify_cases(manifest, folder / "twin")


def test_an_export_spares_a_folder_in_use_and_leaves_nothing_if_it_stops(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_cases("tri_inverse", tmp_path / "cases", progress=interrupt)
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "mine").touch()
    with pytest.raises(FileExistsError, match="wanted a new or empty one"):
        export_cases("tri_inverse", tmp_path)
