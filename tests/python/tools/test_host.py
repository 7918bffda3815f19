"""What the surrounding process has set, or does to lastbit, changes no result and harms no file."""

import contextlib
import ctypes
import ctypes.util
import io
import os
import platform
import signal
import stat
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

import lastbit as lb
from lastbit import _cli
from lastbit._base import files
from lastbit._base.host import lenient_streams
from lastbit._base.progress import reporting
from lastbit._evidence.recorded import digest
from lastbit._evidence.trials import Trial
from lastbit._ops.registry import MODES

CHATTY = """
import sys
from lastbit import _cli
from lastbit._cli import doctor

def run(arguments):
    for stream in (sys.stdout, sys.stderr):
        print("\\N{EN DASH}", file=stream, flush=True)
    with open("result", "w") as file:
        print("noise", flush=True)
        file.write("kept")
    return 1

doctor.run = run
sys.exit(_cli.main(["doctor"]))
"""


def in_shell(tmp_path, redirections, **options):
    command = ["sh", "-c", f'"$0" -c "$1" {redirections}', sys.executable, CHATTY]
    return subprocess.run(command, cwd=tmp_path, check=False, **options)


@pytest.fixture(autouse=True)
def _importable_from_anywhere(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(lb.__path__[0]))


@pytest.mark.parametrize("redirections", [">&-", "2>&-", "<&- >&- 2>&-", ""])
def test_a_command_needs_no_reader(tmp_path, redirections):
    reader, writer = os.pipe()
    os.close(reader)
    assert in_shell(tmp_path, redirections, stdout=writer, stderr=writer).returncode == 1
    os.close(writer)
    assert (tmp_path / "result").read_text() == "kept"


def test_a_missing_stderr_does_not_spill_into_an_ascii_stdout(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert in_shell(tmp_path, "2>&-", capture_output=True).stdout == b"\\u2013\nnoise\n"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full")
def test_output_lost_to_a_full_disk_is_an_error(tmp_path):
    done = in_shell(tmp_path, ">/dev/full", capture_output=True)
    assert done.returncode == _cli.USAGE_ERROR
    assert b"No space left" in done.stderr


def test_a_closed_or_missing_stream_object(monkeypatch):
    closed = io.StringIO()
    closed.close()
    for stream in (closed, None):
        monkeypatch.setattr(sys, "stderr", stream)
        with reporting(True, "work", delay=0) as report:
            assert report is None
        with lenient_streams():
            assert sys.stderr.write("text") == 4
        assert sys.stderr is stream


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_during_a_write_leaves_the_old_file_alone(tmp_path, number):
    (tmp_path / "file").write_text("old")
    script = f"""
import pathlib, signal
from lastbit._base import files
signal.signal({number}, signal.default_int_handler if {number} == 2 else signal.SIG_DFL)
with files.replacing(pathlib.Path("file")) as scratch:
    scratch.write_text("half")
    signal.raise_signal({number})
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == -number
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_a_hosts_own_signal_handler_stays(tmp_path):
    before = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        with files.replacing(tmp_path / "file") as scratch:
            scratch.touch()
            assert signal.getsignal(signal.SIGTERM) is signal.SIG_IGN
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_link_a_pipe_and_permissions_outlive_a_write(tmp_path):
    target, link, pipe = tmp_path / ("long" * 63), tmp_path / "link", tmp_path / "pipe"
    target.touch(0o600)
    link.symlink_to(target)
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    for path in (link, pipe):
        files.prepare_file("--json", path)
        files.write_text(path, "new")
    assert os.read(reader, 9) == target.read_bytes() == b"new"
    os.close(reader)
    assert link.is_symlink()
    assert pipe.is_fifo()
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("rule", [lb.chunk_gated_delta_rule, lb.gated_delta_rule])
def test_a_warning_that_raises_leaves_the_state_as_it_was(rule):
    case = lb.cases.gated_delta_rule(tokens=1, key_size=20, with_state=True)
    before = case["initial_state"].copy()
    warnings.simplefilter("error")
    with pytest.raises(lb.ParityWarning):
        rule(**case, inplace_state=True)
    lb.assert_bit_equal(case["initial_state"], before)


@contextlib.contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


FE_UPWARD = 0x800 if platform.machine() == "x86_64" else 0x400000
LIBM = ctypes.CDLL(ctypes.util.find_library("m"))
HOSTS = {
    "rounding up": lambda: setting(LIBM.fesetround, FE_UPWARD, 0),
    "flush to zero": lambda: setting(torch.set_flush_denormal, True, False),
    "default dtype": lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "default device": lambda: torch.device("meta"),
    "autocast": lambda: torch.autocast("cpu"),
    "NumPy raises": lambda: np.errstate(all="raise"),
}


@pytest.mark.parametrize("op", MODES)
def test_no_setting_changes_an_ops_inputs_or_results(op):
    trial = Trial(op, MODES[op].recorded[0].case)

    def bits():
        inputs = trial.inputs("cpu")
        return [*filter(torch.is_tensor, inputs.values()), *trial.ours(inputs)]

    expected = digest(bits())
    for name, host in HOSTS.items():
        with host():
            found = bits()
        assert digest(found) == expected, name


@pytest.mark.parametrize("op", ["rope", "prefill", "conv", "gates", "gated_norm", "norm_rope"])
def test_no_setting_changes_an_ops_gradients(op):
    trial = Trial(op, {"tokens": 3, "dtype": "float32"})
    inputs = trial.inputs("cpu")
    first = next(iter(inputs.values())).requires_grad_()

    def gradient():
        result = trial.ours(inputs)[0]
        return torch.autograd.grad(result, first, result.detach())

    expected = gradient()
    for name, host in HOSTS.items():
        with host():
            found = gradient()
        lb.assert_bit_equal(found, expected, name=name)


@pytest.mark.parametrize("host", HOSTS)
def test_no_setting_changes_a_study_or_a_table(host):
    case = lb.cases.gated_delta_rule(tokens=70, key_size=16, magnitude=1e-39)
    scaling = {"type": "yarn", "original_max_position_embeddings": 7}
    config = {"head_dim": 8, "rope_theta": 1e4, "max_position_embeddings": 30}

    def figures():
        tables = lb.oracle.rope_tables(config | {"rope_scaling": scaling}, [3])
        return lb.studies.gdn_cases([case]).tables, digest(tables)

    with HOSTS[host]():
        found = figures()
    assert found == figures()


def test_every_filter_sees_a_warning_whatever_came_before():
    case = lb.cases.gated_delta_rule(tokens=1, key_size=20)
    warnings.simplefilter("ignore")
    lb.gated_delta_rule(**case)
    warnings.simplefilter("error")
    with pytest.raises(lb.ParityWarning):
        lb.gated_delta_rule(**case)
