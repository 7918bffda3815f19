"""A call that is stopped, or that the system gets in the way of, harms nothing."""

import contextlib
import signal
import subprocess
import sys

import numpy as np
import pytest

import lastbit as lb
from lastbit import cases, oracle


@contextlib.contextmanager
def interrupted_after(seconds):
    """Expects a Ctrl-C, which comes after that much CPU time."""
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def stretched(x, axis, size):
    return np.broadcast_to(x, (*x.shape[:axis], size, *x.shape[axis + 1 :]))


@pytest.mark.parametrize("pool", [False, True])
@pytest.mark.parametrize(
    "rule", [lb.chunk_gated_delta_rule, lb.recurrent_gated_delta_rule, lb.gated_delta_rule]
)
def test_ctrl_c_leaves_a_state_in_place_as_it_was(rule, pool):
    """The two short sequences are done long before the third."""
    tokens = 2_000_000
    case = cases.gated_delta_rule(tokens=1, heads=1, key_heads=1, key_size=256, value_size=32)
    case |= {name: stretched(case[name], 1, tokens) for name in ("q", "k", "v", "g", "beta")}
    state = cases.random((5 if pool else 3, 1, 256, 32), dtype="float32")
    before = state.copy()
    case |= {"initial_state": state, "cu_seqlens": [0, 1, 3, tokens], "inplace_state": True}
    with interrupted_after(0.05):
        rule(**case, state_indices=[4, -1, 1] if pool else None, profile="invariant-1")
    lb.assert_bit_equal(state, before)


LONG_TASKS = {
    "one long row": lambda **settings: oracle.causal_conv1d(
        stretched(np.full((1, 1, 1), 0.3), 2, 10**6), np.ones((1, 4)), **settings
    ),
    "one wide solve": lambda **settings: oracle.tri_solve(
        cases.random((400, 400)), cases.random((400, 400)), **settings
    ),
}


@pytest.mark.parametrize("name", LONG_TASKS)
def test_an_oracle_reports_from_inside_one_long_task(name):
    def stop(share):
        raise LookupError(share)

    with pytest.raises(LookupError) as stopped:
        LONG_TASKS[name](precision=512, progress=stop)
    assert stopped.value.args[0] < 0.5


def run_python(code):
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr


def test_python_exits_cleanly_while_daemon_threads_are_inside_calls():
    """One thread is between short calls, one deep in a long one, and one in its callback."""
    run_python("""
import threading, time, lastbit as lb
short, long = lb.cases.gated_delta_rule(tokens=4), lb.cases.gated_delta_rule(tokens=4000)
inside = threading.Event()
def report(share):
    inside.set()
    while True:
        time.sleep(0.001)
def work(case, **settings):
    while True:
        lb.oracle.gated_delta_rule(**case, **settings)
for case, precision, progress in ((short, 53, False), (long, 512, False), (long, 512, report)):
    settings = {"precision": precision, "progress": progress}
    threading.Thread(target=work, args=(case,), kwargs=settings, daemon=True).start()
inside.wait()
class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)
last = SlowExit()
""")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_call_goes_on_with_the_threads_that_it_can_start():
    run_python("""
import os, resource, lastbit as lb
os.environ["LASTBIT_NUM_THREADS"] = "1"
case = lb.cases.rope(tokens=2048, heads=16)
expected = lb.rope(**case)
os.environ["LASTBIT_NUM_THREADS"] = "64"
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
limits = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (size + (34 << 20), limits[1]))
lb.rope(**case, inplace=True)
resource.setrlimit(resource.RLIMIT_AS, limits)
lb.assert_bit_equal((case["q"], case["k"]), expected)
""")
