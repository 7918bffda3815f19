"""Runs one workload's contenders."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from lastbit._base import timing
from lastbit._base.arrays import to_cpu
from lastbit._base.compare import compare
from lastbit._evidence.trials import Trial, results_in
from lastbit._ops.registry import MODES
from lastbit._ops.spec import Benchmark


@dataclass
class Result:
    contender: str
    status: str = "ok"
    """Or "missing", for a peer that is not installed, or what it raised."""
    microseconds: float | None = None
    graph_microseconds: float | None = None
    peak_bytes: int | None = None
    differing_shares: list[float] | None = None
    """For each result, the share of its elements whose bits are not the reference's."""
    spread: float = 0.0
    graph_spread: float = 0.0
    busy: bool = False
    """Whether other work shared the CPU on which it was timed."""


def _time(workload: Benchmark, call: timing.Call, result: Result) -> None:
    if workload.device == "cpu":
        busy = timing.cpu_is_busy()
        [(result.microseconds, result.spread)] = timing.in_rounds(timing.on_cpu, call)
        result.busy = busy or timing.cpu_is_busy()
        return
    timer = timing.per_call if workload.host_bound else timing.on_gpu
    [(result.microseconds, result.spread)] = timing.in_rounds(timer, call)
    result.peak_bytes = timing.peak_bytes(call)
    replay = timing.as_graph(call)
    [(result.graph_microseconds, result.graph_spread)] = timing.in_rounds(timer, replay)


def measure(
    op: str, workload: Benchmark, wanted: Callable[[str], bool]
) -> tuple[str, list[Result]]:
    """The name of the reference, which is FLA in a row without eager, and the results."""
    import torch

    on_gpu = workload.device == "cuda"
    results = {}
    expected = None
    # A graph cannot be captured on the default stream, and a backward pass follows its forward's.
    with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():
        inputs = Trial(op, workload.case).inputs(workload.device)
        contenders = (workload.contenders or MODES[op].contenders)(inputs)
        if not on_gpu and not workload.contenders:  # the peers are GPU kernels
            contenders = {name: contenders[name] for name in ("lastbit", "eager")}
        reference = "FLA" if "FLA" in contenders and "eager" not in contenders else "eager"
        for name in sorted(filter(wanted, contenders), key=lambda name: name != reference):
            result = results[name] = Result(name)
            try:
                call = contenders[name]()
                values = [to_cpu(x) for x in results_in(call())]
                if name == reference and on_gpu:  # on a CPU, eager is another arithmetic
                    expected = values
                elif expected and values:
                    pairs = zip(values, expected, strict=True)
                    result.differing_shares = [compare(*pair).differing_share for pair in pairs]
                _time(workload, call, result)
            except ModuleNotFoundError:
                result.status = "missing"
            except Exception as error:  # a peer's failure is a result, and the run goes on
                result.status = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return reference, [results[name] for name in contenders if name in results]
