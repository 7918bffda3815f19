"""A kernel in a child process: whatever it does, there is a verdict, and nothing is left behind."""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lastbit as lb
from lastbit._cli import main
from lastbit.checker import replay
from lastbit.checker._child import parent

SMALL = {
    "dtypes": "float32",
    "sizes": (16, 32),
    "arrays": "numpy",
    "progress": False,
    "quick": True,
}


def at_32(misbehave):
    """A sound kernel, but for matrices of 32. Nothing in it refers to this module."""

    def kernel(l):
        if l.shape[-1] == 32:
            misbehave()
        return lb.tri_inverse(l)

    return kernel


@pytest.mark.parametrize(
    ("misbehave", "name", "words"),
    [
        (lambda: ctypes.string_at(0), "crashes", "Segmentation fault"),
        (lambda: (ctypes.CDLL(None).printf(b"n < 32"), os.abort()), "crashes", "printing 'n < 32'"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "crashes", "signal 9"),
        (lambda: ctypes.CDLL(None).exit(0), "exits", "status 0"),
        (lambda: os._exit(3), "exits", "status 3"),
    ],
)
def test_a_death_is_a_finding_with_its_case_and_the_run_goes_on(misbehave, name, words, tmp_path):
    verdict = lb.check("tri_inverse", at_32(misbehave), isolate=True, save_to=tmp_path, **SMALL)
    (finding,) = verdict.findings
    assert (verdict.exit_code, finding.name) == (1, name)
    assert words in finding.evidence
    assert verdict.parts["structure"].status == "pass"
    assert finding.case.inputs["l"].shape == (1, 32, 32)
    again = replay(finding.path, at_32(misbehave), isolate=True, arrays="numpy")
    assert again.findings[0].name == name


def test_a_crash_is_no_way_to_refuse_an_optional_feature():
    def kernel(l):
        return lb.tri_inverse(l) if l.ndim == 3 else os.abort()

    verdict = lb.check("tri_inverse", kernel, isolate=True, save_to=False, **SMALL)
    assert [finding.name for finding in verdict.findings] == ["crashes"]


def test_a_hang_is_a_finding_and_too_many_end_the_run(monkeypatch):
    monkeypatch.setattr(parent, "MAX_HANGS", 2)
    # PyDLL keeps the GIL, as a C extension would.
    verdict = lb.check(
        "tri_inverse", lambda l: ctypes.PyDLL(None).pause(), timeout=0.2, save_to=False, **SMALL
    )
    (finding,) = verdict.findings
    assert (finding.name, finding.case.op) == ("hangs", "tri_inverse")
    assert "did not return in 0.2 s" in finding.evidence
    assert "pass" not in {part.status for part in verdict.parts.values()}


@pytest.mark.parametrize("can_fork", [parent.CAN_FORK, False])
def test_a_child_gives_the_verdict_of_a_direct_call(can_fork, monkeypatch):
    monkeypatch.setattr(parent, "CAN_FORK", can_fork)
    sign = -1
    verdicts = [
        lb.check(
            "tri_inverse", lambda l: lb.tri_inverse(sign * l), isolate=x, save_to=False, **SMALL
        )
        for x in (False, True)
    ]
    assert verdicts[0].findings
    assert verdicts[0].to_json() == verdicts[1].to_json()


def test_a_kernel_that_cannot_be_sent_is_named():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="fn: got one that cannot be sent to a child process"):
        lb.check("tri_inverse", lambda l: lock, isolate=True)
    for timeout in (0, "5", np.nan):
        with pytest.raises(ValueError, match="timeout: got"):
            lb.check("tri_inverse", "lastbit:tri_inverse", timeout=timeout)


def test_a_module_that_ends_the_process_as_it_loads_is_bad_usage(tmp_path, capsys):
    (tmp_path / "k.py").write_text("import os\nos._exit(0)")
    assert main(["check", f"{tmp_path}/k.py:f"]) == 2
    assert "does not load: it ended the process with status 0" in capsys.readouterr().err


def command(folder, source, *flags):
    (folder / "k.py").write_text(source)
    words = ["check", "k.py:f", "--arrays", "numpy", "--dtypes", "float32", "--sizes", "16"]
    return [sys.executable, "-m", "lastbit", *words, *flags]


def test_nothing_that_a_kernel_prints_reaches_the_json(tmp_path):
    source = r"""
import atexit, ctypes, os, lastbit
print("loading")
atexit.register(print, "leaving")
def f(l):
    ctypes.CDLL(None).printf(b"printf\n")
    os.write(1, b"\xff" * 70000)
    return lastbit.tri_inverse(l)
"""
    run = subprocess.run(
        command(tmp_path, source, "--json", "-"), cwd=tmp_path, capture_output=True
    )
    assert json.loads(run.stdout)["ok"]
    assert all(word in run.stderr for word in (b"loading", b"printf", b"leaving"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_a_stopped_check(stop, tmp_path):
    source = """
import ctypes, os, subprocess
def f(l):
    pipe = os.open("alive", os.O_WRONLY)
    subprocess.Popen(["sleep", "100"], stdout=pipe)
    os.write(pipe, b"!")
    ctypes.PyDLL(None).sleep(100)
"""
    os.mkfifo(tmp_path / "alive")
    (scratch := tmp_path / "scratch").mkdir()
    environment = os.environ | {"TMPDIR": str(scratch)}
    with contextlib.ExitStack() as stack:
        check = subprocess.Popen(
            command(tmp_path, source),
            cwd=tmp_path,
            env=environment,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        stack.enter_context(check)
        alive = stack.enter_context(open(tmp_path / "alive", "rb", buffering=0))
        assert alive.read(1) == b"!"
        check.send_signal(stop)
        # The worker and its own child hold the first pipe, and the supervisor the second.
        assert select.select([alive], [], [], 30)[0]
        assert alive.read(1) == b""
        assert b"Traceback" not in check.communicate(timeout=30)[1]
    assert check.returncode != 0
    assert list(scratch.iterdir()) == []


def test_checks_in_threads_leave_the_warning_filters_alone():
    before, seen = list(warnings.filters), []

    def kernel(l):
        seen.append(warnings.filters == before)
        return lb.tri_inverse(l)  # it would warn, which the tests' filter makes an error

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda _: lb.check("tri_inverse", kernel, **SMALL), range(2)))
    assert all(seen)


@pytest.mark.gpu
def test_a_cuda_fault_is_a_finding_and_the_run_goes_on():
    def kernel(l):
        import torch

        return lb.tri_inverse(l[torch.arange(len(l), device=l.device) + (l.shape[-1] == 32)])

    options = SMALL | {"arrays": "torch", "device": "cuda", "save_to": False}
    verdict = lb.check("tri_inverse", kernel, isolate=True, **options)
    assert [finding.name for finding in verdict.findings] == ["device fault"]
    assert verdict.parts["structure"].status == "pass"
