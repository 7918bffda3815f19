"""Timers for the benchmark and the report. All give the median, in microseconds."""

import hashlib
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

Call = Callable[[], object]

_L2_FLUSH_BYTES = 256 << 20


AGREEMENT = 0.15
"""Two times are compared only if neither has a larger spread."""


def cpu_is_busy(seconds: float = 0.05) -> bool:
    """Whether other work keeps this process from its cores. A library that waits for all its
    threads then slows down by a steady factor, so that rounds agree on a time that is wrong."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    block = bytes(4 << 20)

    def share_of_a_core(_: int) -> float:
        start, used = time.perf_counter(), time.thread_time()
        while (wall := time.perf_counter() - start) < seconds:
            hashlib.sha256(block)  # which lets the other threads run
        return (time.thread_time() - used) / wall

    with ThreadPoolExecutor(cores) as pool:
        return statistics.mean(pool.map(share_of_a_core, range(cores or 1))) < 1 - AGREEMENT


def in_rounds(timer: Callable[[Call], float], *calls: Call) -> list[tuple[float, float]]:
    """Times the calls by turns, three times over. For each it gives the median and the spread: the
    share of the median by which the furthest round is off."""
    rounds = [[timer(call) for call in calls] for _ in range(3)]
    ordered = map(sorted, zip(*rounds, strict=True))
    return [(middle, max(high - middle, middle - low) / middle) for low, middle, high in ordered]


def on_cpu(call: Call, seconds: float = 0.1) -> float:
    call()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def on_gpu(call: Call, seconds: float = 0.03) -> float:
    """GPU time between two events. Clearing the L2 cache before each call also gives the host a
    head start, so a short launch overhead does not count."""
    import torch

    flush = torch.empty(_L2_FLUSH_BYTES, dtype=torch.uint8, device="cuda")

    def run(count: int) -> float:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in events:
            flush.zero_()
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
        return float(statistics.median(start.elapsed_time(end) for start, end in events)) * 1e3

    return run(max(5, min(200, int(seconds * 1e6 / run(3)))))


def per_call(call: Call, calls: int = 200) -> float:
    """Wall time for each call of a loop that does not wait for the GPU: the host's overhead."""
    import torch

    def loop() -> None:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()

    return on_cpu(loop, 0.03) / calls


def as_graph(call: Call) -> Call:
    """The replay of `call` captured on the current stream, which must not be the default one."""
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        call()
    replay: Call = graph.replay
    return replay


def peak_bytes(call: Call) -> int:
    """The most GPU memory that a call holds beyond its inputs, its results included."""
    import torch

    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return int(torch.cuda.max_memory_allocated() - before)


def duration(microseconds: float, spread: float) -> str:
    if microseconds >= 1e4:
        return f"{microseconds / 1e3:.1f} ms +-{spread:.0%}"
    return f"{microseconds:.{1 if microseconds < 100 else 0}f} us +-{spread:.0%}"
