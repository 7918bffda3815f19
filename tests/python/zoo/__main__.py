"""Prints the checker's false-alarm rate and catch rate: `python -m zoo`, from tests/python."""

import argparse
import re
import sys
import time
from collections import Counter, defaultdict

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
    shared = ("dtypes", "sizes", "heads", "conventions", "lacks")
    return specimen.op, str([specimen.options.get(name) for name in shared])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sound", type=int, nargs="*", default=range(3), metavar="SEED")
    parser.add_argument("--faulty", type=int, nargs="*", default=[0], metavar="SEED")
    parser.add_argument("--quick", action="store_true", help="run the quick check")
    parser.add_argument("--only", default="", metavar="REGEX", help="picks kernels by op-name")
    parser.add_argument("--verdicts", action="store_true", help="print every verdict")
    arguments = parser.parse_args(argv)
    torch.set_num_threads(1)
    totals = defaultdict(Counter)
    for seed in sorted({*arguments.sound, *arguments.faulty}):
        chosen = SOUND * (seed in arguments.sound) + FAULTY * (seed in arguments.faulty)
        for specimen in sorted(chosen, key=sharing_order):
            if not re.search(arguments.only, str(specimen)):
                continue
            start = time.process_time()
            verdict = specimen.check(seed=seed, quick=arguments.quick)
            counts = counts_for(specimen, verdict)
            totals[specimen.op].update(counts)
            amiss = counts.get("false alarms") or counts.get("named") == 0
            names = [f"{finding.kind}: {finding.name}" for finding in verdict.findings]
            seconds = time.process_time() - start
            mark = "AMISS " if amiss else ""
            print(f"{mark}{specimen}, seed {seed}, {seconds:.1f} s: {names or 'pass'}", flush=True)
            if amiss or arguments.verdicts:
                print(verdict, flush=True)
    for op, counts in totals.items():
        print(f"{op}: {dict(counts)}")
    total = sum(totals.values(), Counter())
    all_caught = total["caught"] == total["faulty runs"]
    proved = all_caught and total["named"] >= 0.9 * total["faulty runs"]
    return 0 if proved and not total["false alarms"] else 1


if __name__ == "__main__":
    sys.exit(main())
