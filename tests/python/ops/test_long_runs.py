"""Long CPU work reports its progress, can be stopped, and leaves the GIL to other threads."""

import signal
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest

import lastbit as lb
from lastbit import cases, oracle
from lastbit._base.progress import reporting


def long_run(name):
    """Each would take a minute or so, were it not stopped."""
    if name in ("tri_inverse", "condition_number"):
        inputs = {"l": cases.random((2, 700, 700), scale=0.01)}
    else:
        inputs = cases.gated_delta_rule(tokens=8000, key_size=64)
    if name == "gated_delta_rule_backward":
        inputs["grad_out"] = inputs["v"]
    return partial(getattr(oracle, name), **inputs, precision=512)


@pytest.mark.parametrize(
    ("name", "threads"),
    [
        ("gated_delta_rule", "1"),
        ("gated_delta_rule_backward", "2"),
        ("tri_inverse", "2"),
        ("condition_number", "1"),
    ],
)
def test_progress_rises_until_its_exception_stops_the_run(name, threads, monkeypatch):
    monkeypatch.setenv("LASTBIT_NUM_THREADS", threads)
    shares = []

    def report(share):
        assert threading.current_thread() is threading.main_thread()
        shares.append(share)
        if share > shares[0]:
            raise LookupError("enough")

    with pytest.raises(LookupError, match="enough"):
        long_run(name)(progress=report)
    assert 0 <= shares[0] == shares[-2] < shares[-1] < 0.5


def test_ctrl_c_stops_a_run():
    run, shares, over = long_run("gated_delta_rule"), [], threading.Event()

    def interrupt():
        while not over.is_set():
            if shares:
                return signal.raise_signal(signal.SIGINT)
            time.sleep(0.01)
        return None

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    thread = threading.Thread(target=interrupt)
    thread.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            run(progress=shares.append)  # it runs no bytecode, so only lastbit sees the signal
    finally:
        over.set()
        thread.join()
        signal.signal(signal.SIGINT, previous)
    assert shares[-1] < 0.5


@pytest.mark.parametrize(
    "rule", [lb.gated_delta_rule, partial(oracle.gated_delta_rule, progress=False)]
)
def test_other_threads_run_meanwhile(rule):
    case, go, ran = cases.gated_delta_rule(), threading.Event(), []
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # no thread now gets the GIL unless it is given up
    try:
        thread = threading.Thread(target=lambda: ran.append(go.wait()))
        thread.start()
        go.set()
        for _ in range(1000):
            rule(**case)
            if ran:
                break
        assert ran
    finally:
        sys.setswitchinterval(interval)
    thread.join()


def test_only_a_long_run_on_a_terminal_shows_a_bar(capsys, monkeypatch):
    with reporting(True, "in a log", delay=0) as report:
        assert report is None
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    oracle.tri_inverse(np.zeros((3, 3)))
    assert capsys.readouterr() == ("", "")
    with reporting(True, "the inverse", delay=0) as report:
        report(0.5)
    out, err = capsys.readouterr()
    assert not out
    assert "the inverse" in err
