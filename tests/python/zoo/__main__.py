"""Prints the checker's false-alarm rate and catch rate: `python -m zoo`, from tests/python."""

import argparse
import itertools
import json
import os
import re
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import torch

from . import FAULTY, SOUND


def counts_for(specimen, verdict):
    if not specimen.faults:
        return {"sound runs": 1, "false alarms": int(not verdict.ok)}
    caught = verdict.exit_code == 1
    named = caught and not specimen.unnamed(verdict) and specimen.faults != ("unexplained",)
    more = len(verdict.findings) > len(specimen.faults)
    return {"faulty runs": 1, "caught": int(caught), "named": int(named), "with more": int(more)}


def sharing_order(specimen):
    """Kernels in a row with the same cases share their oracles and baselines."""
    shared = ("dtypes", "sizes", "heads", "conventions", "lacks", "precision")
    return specimen.op, str([specimen.options.get(name) for name in shared])


def parsed(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--sound", type=int, nargs="*", metavar="SEED", help="default: 0 to 2, and 0 to 19 if quick"
    )
    add("--faulty", type=int, nargs="*", default=[0], metavar="SEED", help="default: 0")
    add("--quick", action="store_true", help="run only the quick check")
    add("--default", action="store_true", help="run only the default check")
    add("--only", default="", metavar="REGEX", help="picks kernels by op-name")
    add("--log", type=Path, metavar="FILE", help="keeps each run's counts, and skips those it has")
    add("--verdicts", action="store_true", help="print every verdict")
    return parser.parse_args(argv)


def runs(arguments):
    """Each kernel, seed and `quick`. Seed by seed, so that a run which is cut short is of use."""
    found = []
    for quick in [arguments.quick] if arguments.quick != arguments.default else [True, False]:
        seeds = range(20 if quick else 3) if arguments.sound is None else arguments.sound
        found += itertools.product(SOUND, seeds, [quick])
        found += itertools.product(FAULTY, arguments.faulty, [quick])
    found = [run for run in found if re.search(arguments.only, str(run[0]))]
    return sorted(found, key=lambda run: (run[1], not run[2], sharing_order(run[0])))


def checked(specimen, seed, quick, title, show):
    start = time.process_time()
    verdict = specimen.check(seed=seed, quick=quick)
    counts = counts_for(specimen, verdict)
    amiss = counts.get("false alarms") or counts.get("named") == 0
    names = [f"{finding.kind}: {finding.name}" for finding in verdict.findings]
    seconds = time.process_time() - start
    print(f"{'AMISS ' if amiss else ''}{title}, {seconds:.1f} s: {names or 'pass'}", flush=True)
    if amiss or show:
        print(verdict, flush=True)
    return counts


def main(argv=None):
    arguments = parsed(argv)
    log = arguments.log or Path(os.devnull)
    totals = defaultdict(Counter)
    with log.open("a") as file:
        done = dict(map(json.loads, log.read_text().splitlines()))
        for specimen, seed, quick in runs(arguments):
            kind = "faulty" if specimen.faults else "sound"
            title = f"{kind} {specimen}, {'quick' if quick else 'default'}, seed {seed}"
            if title not in done:
                done[title] = checked(specimen, seed, quick, title, arguments.verdicts)
                print(json.dumps([title, done[title]]), file=file, flush=True)
            totals[specimen.op].update(done[title])
    for op, counts in totals.items():
        print(f"{op}: {dict(counts)}")
    total = sum(totals.values(), Counter())
    all_caught = total["caught"] == total["faulty runs"]
    proved = all_caught and total["named"] >= 0.9 * total["faulty runs"]
    return 0 if proved and not total["false alarms"] else 1


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(main())
