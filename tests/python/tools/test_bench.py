"""`lastbit bench` without a GPU, on its own rows cut down to a few tokens."""

import json
import time
from functools import partial

import pytest

import lastbit as lb
from lastbit import _cli
from lastbit._base import machine, timing
from lastbit._cli.bench import command
from lastbit._evidence.trials import Trial
from lastbit._ops.gdn import benchmark, oracle

ROWS = [row for _, row in command.workloads()]


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    rows = [(op, row._replace(case=row.case | {"tokens": 4})) for op, row in command.workloads()]
    monkeypatch.setattr(command, "workloads", lambda: rows)
    monkeypatch.setattr(machine, "gpu_name", lambda: None)
    monkeypatch.setattr(timing, "on_cpu", partial(timing.on_cpu, seconds=0))


def bench(tmp_path, *flags):
    path = tmp_path / "new folder" / "bench.json"
    return _cli.main(["bench", "--json", str(path), *flags]), json.loads(path.read_text())


def statuses(found):
    return [{x["contender"]: x["status"] for x in row["results"]} for row in found["rows"]]


def test_the_cpu_rows_run_and_the_gpu_rows_are_listed(tmp_path, capsys):
    code, found = bench(tmp_path)
    assert (code, found["format"], found["version"], found["gpu"]) == (0, "lastbit-bench", 1, None)
    assert found["versions"]["lastbit"] == lb.__version__
    assert [row["name"] for row in found["rows"]] == [x.name for x in ROWS if x.device == "cpu"]
    assert found["not_run"] == [x.name for x in ROWS if x.device == "cuda"]
    assert all(list(row.values()) == ["ok", "ok"] for row in statuses(found))
    assert all(type(x["microseconds"]) is float for row in found["rows"] for x in row["results"])
    ran, _, not_run = capsys.readouterr().out.partition("Not run, for want of a GPU")
    assert all(row.name in (ran if row.device == "cpu" else not_run) for row in ROWS)


@pytest.mark.parametrize(
    ("spread", "busy", "shown"), [(0.1, False, True), (0.2, False, False), (0.1, True, False)]
)
def test_a_ratio_needs_rounds_that_agree_on_a_free_cpu(spread, busy, shown, monkeypatch, capsys):
    monkeypatch.setattr(timing, "in_rounds", lambda *_: [(50.0, spread)])
    monkeypatch.setattr(timing, "cpu_is_busy", lambda: busy)
    assert _cli.main(["bench", "--only", "cpu rope"]) == 0
    printed = capsys.readouterr().out
    assert printed.count(f"50.0 us +-{spread:.0%}") == 2
    assert (" 1.00" in printed, "the CPU was busy" in printed) == (shown, busy)


def test_a_cpu_is_busy_if_threads_do_not_get_their_time(monkeypatch):
    monkeypatch.setattr(time, "thread_time", lambda: time.perf_counter() / 2)
    assert timing.cpu_is_busy()
    monkeypatch.setattr(time, "thread_time", lambda: 2 * time.perf_counter())
    assert not timing.cpu_is_busy()


def test_the_oracles_peer_computes_the_same_thing():
    op, row = next(x for x in command.workloads() if "oracle" in x[1].name)
    inputs = Trial(op, row.case).inputs("cpu")
    ours, theirs = (prepare()() for prepare in row.contenders(inputs).values())
    assert all(lb.compare(*pair).rel_l2_error < 1e-14 for pair in zip(ours, theirs, strict=True))


def test_only_picks_rows_and_skip_drops_peers_but_never_lastbit(tmp_path):
    code, found = bench(tmp_path, "--only", "CPU Rope", "--skip", "Eager", "--skip", "lastbit")
    assert (code, statuses(found), found["not_run"]) == (0, [{"lastbit": "ok"}], [])


def test_a_dash_prints_the_json_and_nothing_else(capsys):
    assert _cli.main(["bench", "--only", "cpu rope", "--json", "-"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["rows"][0]["name"] in err


def test_a_run_that_measured_nothing_fails(tmp_path):
    code, found = bench(tmp_path, "--only", "inverse")
    assert (code, found["rows"], len(found["not_run"])) == (1, [], 1)


@pytest.mark.parametrize(
    ("owner", "name", "error", "code", "expected"),
    [
        (benchmark, "_token_loop", ModuleNotFoundError("peer"), 0, ["ok", "missing"]),
        (benchmark, "_token_loop", OSError("broken\nat length"), 0, ["ok", "OSError: broken"]),
        (oracle, "gated_delta_rule", OSError("broken"), 1, ["OSError: broken", "ok"]),
    ],
)
def test_only_lastbits_own_failure_fails_a_run(
    owner, name, error, code, expected, tmp_path, monkeypatch
):
    def fail(*args, **keywords):
        raise error

    monkeypatch.setattr(owner, name, fail)
    got, found = bench(tmp_path, "--only", "oracle")
    assert (got, list(statuses(found)[0].values())) == (code, expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--only", "softmax"], "--only: got ['softmax'], wanted a part of one of: rope forward"),
        (["--json", "."], "--json: got the folder ., wanted a file"),
    ],
)
def test_a_bad_flag_is_named_before_anything_runs(flags, message, capsys):
    assert _cli.main(["bench", *flags]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert message in err


def test_an_unknown_flag_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        _cli.main(["bench", "--fast"])
    assert "--fast" in capsys.readouterr().err
