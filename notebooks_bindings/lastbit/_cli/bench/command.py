"""Times lastbit, HF eager, the installed peers and a plain copy of the same bytes, in one run
on random data. GPU rows need a GPU; the rows that start with "cpu" run anywhere."""

import argparse
import json
import os
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

from lastbit._base import eager, files, machine
from lastbit._base.tabular import as_text
from lastbit._base.timing import AGREEMENT, duration
from lastbit._hf.benchmark import PATCHED_LAYER
from lastbit._ops.registry import MODES
from lastbit._ops.spec import Benchmark

from .measure import Result, measure

FORMAT = {"format": "lastbit-bench", "version": 1}
_PEERS = ("fla-core", "liger-kernel", "flashinfer-python", "flash-qla")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        action="append",
        metavar="TEXT",
        help="run the rows whose name contains TEXT; repeatable",
    )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="TEXT",
        help="leave out the peers whose name contains TEXT; repeatable",
    )
    parser.add_argument("--json", metavar="FILE", help="write every number as JSON; - prints it")


def workloads() -> list[tuple[str, Benchmark]]:
    """Each with the name of its mode, the GPU's first."""
    rows = [(name, row) for name, mode in MODES.items() for row in mode.benchmarks]
    rows.append(("prefill", PATCHED_LAYER))
    return sorted(rows, key=lambda row: row[1].device == "cpu")


def _ratio(time: float | None, ours: float | None, *spreads: float) -> str:
    return f"{time / ours:.2f}" if time and ours and max(spreads) <= AGREEMENT else ""


def _cells(result: Result, ours: Result, reference: str) -> dict[str, str]:
    time, graph, shares = result.microseconds, result.graph_microseconds, result.differing_shares
    base = None if result.busy or ours.busy else ours.microseconds
    return {
        "": result.contender,
        "time": duration(time, result.spread) if time else "",
        "time / lastbit's": _ratio(time, base, result.spread, ours.spread),
        "graph replay": duration(graph, result.graph_spread) if graph else "",
        "replay / lastbit's": _ratio(
            graph, ours.graph_microseconds, result.graph_spread, ours.graph_spread
        ),
        "peak memory": "" if result.peak_bytes is None else f"{result.peak_bytes / 2**20:.0f} MiB",
        f"bits off {reference}": ", ".join(f"{100 * share:.3g}%" for share in shares or ()),
        "note": "the CPU was busy" * result.busy if result.status == "ok" else result.status,
    }


def run(arguments: argparse.Namespace) -> int:
    if not eager.available():
        raise ImportError("this needs torch and transformers: pip install 'lastbit[hf]'")
    os.environ["FLA_FLASH_QLA"] = "0"  # or FLA hands its prefill to FlashQLA, which has its own row
    gpu = machine.gpu_name()
    parts = [text.lower() for text in arguments.only or [""]]
    chosen = [(op, w) for op, w in workloads() if any(part in w.name.lower() for part in parts)]
    if not chosen:
        names = "; ".join(workload.name for _, workload in workloads())
        raise ValueError(f"--only: got {arguments.only}, wanted a part of one of: {names}")
    if arguments.json not in (None, "-"):
        files.prepare_file("--json", Path(arguments.json))
    say = partial(print, file=sys.stderr if arguments.json == "-" else sys.stdout, flush=True)

    def wanted(name: str) -> bool:
        return name == "lastbit" or not any(text.lower() in name.lower() for text in arguments.skip)

    versions = machine.versions("torch", "transformers", "triton", *_PEERS)
    say(f"{gpu or 'No GPU'}, {os.cpu_count()} cores; " + ", ".join(map(" ".join, versions.items())))
    rows, left_out, failed = [], [], False
    for op, workload in chosen:
        if workload.device == "cuda" and gpu is None:
            left_out.append(workload.name)
            continue
        reference, results = measure(op, workload, wanted)
        failed |= results[0].status != "ok"
        say(f"\n{workload.name}\n{as_text([_cells(r, results[0], reference) for r in results])}")
        rows.append(
            {"name": workload.name, "reference": reference, "results": list(map(asdict, results))}
        )
    if left_out:
        say(f"\nNot run, for want of a GPU and a CUDA build: {'; '.join(left_out)}")
    if arguments.json is not None:
        found = {
            "gpu": gpu,
            "cores": os.cpu_count(),
            "versions": versions,
            "rows": rows,
            "not_run": left_out,
        }
        text = json.dumps(FORMAT | found, indent=1)
        if arguments.json == "-":
            print(text)
        else:
            files.write_text(Path(arguments.json), text + "\n")
    return 1 if failed or not rows else 0
