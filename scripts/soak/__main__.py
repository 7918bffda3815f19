"""Compares lastbit with live HF eager on random calls, for a given time, on a Hopper GPU.

    python scripts/soak --seconds 120

A call follows from its op, seed and number alone, and each miss prints the command that repeats it.
The script runs against any release, on the ops that it has.
"""

import argparse
import importlib
import itertools
import multiprocessing
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch
from draws import Call, Draws

import lastbit as lb

# Each module in ops/ has DRAWS, which maps an op's name to the function that draws one call.
OPS: dict[str, Callable[[Draws], Call]] = {
    name: draw
    for path in sorted(Path(__file__).parent.glob("ops/*.py"))
    for name, draw in importlib.import_module(f"ops.{path.stem}").DRAWS.items()
}

LARGE = 1 << 25
"""Calls of more elements than this take turns, so that the workers' memory does not add up."""


@dataclass
class Tally:
    shapes: set[str] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)


def bits(x: torch.Tensor) -> torch.Tensor:
    return x.view(torch.int16 if x.element_size() == 2 else torch.int32)


def differences(ours: torch.Tensor, eager: torch.Tensor) -> str:
    """Empty if all bits are equal. Any NaN equals any NaN."""
    if (ours.shape, ours.dtype) != (eager.shape, eager.dtype):
        return f"{ours.dtype} {list(ours.shape)}, not {eager.dtype} {list(eager.shape)}"
    ours = ours.to(eager.device)
    if torch.equal(bits(ours), bits(eager)):
        return ""
    off = (bits(ours) != bits(eager)) & ~(ours.isnan() & eager.isnan())
    if not off.any():
        return ""
    first = [int(i) for i in torch.unravel_index(off.flatten().byte().argmax(), off.shape)]
    zeros = int((off & (ours == eager)).sum())
    return f"{int(off.sum())} values differ, {zeros} in the sign of a zero, the first at {first}"


def compare(call: Call, device: str) -> tuple[str, int, list[str]]:
    """The outcome, the number of values compared, and what differs."""
    inputs = call.inputs()
    try:
        ours = call.ours({name: x.to(device) for name, x in inputs.items()})
    except lb.ParityWarning:
        return "outside the envelope", 0, []
    eager = call.eager(inputs)
    if call.finite_only and not all(x.isfinite().all() for x in eager):
        return "not finite", 0, []
    found = [differences(x, y) for x, y in zip(ours, eager, strict=True)]
    misses = [f"result {i}: {text}" for i, text in enumerate(found) if text]
    return "missed" if misses else "equal", sum(x.numel() for x in eager), misses


def work(
    options: argparse.Namespace, numbers: Iterable[int], turn: AbstractContextManager[object]
) -> dict[str, Tally]:
    warnings.simplefilter("error", lb.ParityWarning)
    tallies = {op: Tally() for op in options.op}
    for number in numbers:
        for op, tally in tallies.items():
            if time.time() > options.deadline:
                return tallies
            call = OPS[op](Draws(f"{op} {options.seed} {number}"))
            if call.elements > options.most_elements:
                continue
            large = call.elements > LARGE
            with turn if large else nullcontext():
                try:
                    outcome, values, misses = compare(call, options.device)
                except torch.OutOfMemoryError:
                    outcome, values, misses = "out of memory", 0, []
                if large:
                    torch.cuda.empty_cache()
            tally.counts.update({outcome: 1, "values": values})
            if values:
                tally.shapes.add(call.shape)
            if misses:
                again = f"--op {op} --seed {options.seed} --call {number} --device {options.device}"
                lines = (f"MISS {op} {call.shape}, {call.details}", *misses)
                print(*lines, f"python scripts/soak {again}\n", sep="\n  ", end="", flush=True)
    return tallies


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--op", nargs="+", choices=OPS, default=list(OPS))
    parser.add_argument("--call", type=int, nargs="+", help="run only the calls of these numbers")
    parser.add_argument("--workers", type=int, default=4, help="processes that share the GPU")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu: the twins")
    parser.add_argument(
        "--most-elements", type=float, default=float("inf"), help="pass over any larger call"
    )
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    options.deadline = time.time() + options.seconds
    if options.call:
        results = [work(options, options.call, nullcontext())]
    else:
        with multiprocessing.Manager() as manager, multiprocessing.Pool(options.workers) as pool:
            turn = manager.Lock()
            shares = (
                range(first, sys.maxsize, options.workers) for first in range(options.workers)
            )
            results = pool.starmap(work, [(options, share, turn) for share in shares])

    total: Counter[str] = Counter()
    for op in options.op:
        counts = sum((result[op].counts for result in results), Counter())
        counts["shapes"] = len(set(itertools.chain(*(result[op].shapes for result in results))))
        print(f"{op}:", ", ".join(f"{count:,} {what}" for what, count in sorted(counts.items())))
        total += counts
    print(
        f"{total['missed']} misses in {total['shapes']:,} distinct shapes and "
        f"{total['values']:.2e} values, on {torch.cuda.get_device_name()}"
    )
    return 1 if total["missed"] or not total["values"] else 0


if __name__ == "__main__":
    sys.exit(main())
