"""What the release stored still opens whole. Where nothing reads a format, its keys stay."""

import json
import subprocess
import sys
import tarfile

import numpy as np
import pytest

import lastbit as lb
from released import RELEASE, stored

FILES = RELEASE / "files"


def adjacent_rope(q, k, cos, sin):
    return lb.rope(q, k, cos, sin, pairing="adjacent")


def test_a_case():
    case = lb.cases.load(FILES / "case.safetensors")
    saved = lb.cases.gated_delta_rule(tokens=3, key_size=4)
    saved |= {"scale": 0.25, "cu_seqlens": np.array([0, 1, 3])}
    assert (case.op, case.label, case.notes) == ("gated_delta_rule", "layer 3, größer", {})
    assert list(case.inputs) == list(saved)
    for name, x in saved.items():
        np.testing.assert_array_equal(case.inputs[name], x, strict=True)


def test_a_saved_failure_replays():
    def replay(kernel):
        return lb.checker.replay(FILES / "failure.safetensors", kernel, arrays="numpy")

    assert replay(adjacent_rope).exit_code == 1
    replay(lb.rope).assert_ok()


def keys(data, path=""):
    """The path of each value in a JSON document, with its type unless it is null."""
    if isinstance(data, dict):
        inner = [keys(x, f"{path}.{key}") for key, x in data.items()]
    elif isinstance(data, list):
        inner = [keys(x, f"{path}[]") for x in data]
    else:
        kind = "number" if type(data) in (int, float) else type(data).__name__
        inner = [] if data is None else [{f"{path}: {kind}"}]
    return {path}.union(*inner)


def assert_keeps_the_keys(old, new):
    """`versions` is left out: it names whichever packages are installed."""
    assert (new["format"], new["version"]) == (old["format"], old["version"])
    assert sorted(key for key in keys(old) - keys(new) if not key.startswith(".versions.")) == []


@pytest.mark.parametrize(("op", "judged"), [("gated_delta_rule", 102), ("tri_inverse", 22)])
def test_exported_cases(op, judged, tmp_path):
    with tarfile.open(FILES / f"cases-{op}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    manifest = json.loads((tmp_path / "manifest.json").read_bytes())
    verdict = lb.checker.verify_cases(tmp_path, tmp_path / "twin", save_to=False)
    verdict.assert_ok()
    assert verdict.cases >= judged  # as many as the release did

    again = lb.checker.export_cases(op, tmp_path / "again", **manifest["contract"])
    assert_keeps_the_keys(manifest | {"not_tested": {}}, json.loads(again.read_bytes()))


def test_a_verdict(tmp_path):
    verdict = lb.check(
        "rope", adjacent_rope, dtypes="float32", sizes=8, arrays="numpy", save_to=tmp_path
    )
    old = stored("files/verdict.json") | {"not_tested": {}}  # later releases may test more
    assert_keeps_the_keys(old, json.loads(verdict.to_json()))


def command(*words, hidden=()):
    code = f"""import runpy, sys
sys.modules.update(dict.fromkeys({hidden}))
runpy.run_module("lastbit", run_name="__main__")"""
    subprocess.run([sys.executable, "-c", code, *words], check=True)


def test_a_report(tmp_path):
    command("report", "--out", tmp_path, hidden=("torch", "transformers"))
    new = json.loads((tmp_path / "report.json").read_bytes())
    assert_keeps_the_keys(stored("files/report.json"), new)


def test_a_benchmark(tmp_path):
    command("bench", "--only", "cpu rope twin", "--skip", "eager", "--json", tmp_path / "out.json")
    new = json.loads((tmp_path / "out.json").read_bytes())
    assert_keeps_the_keys(stored("files/bench.json"), new)
