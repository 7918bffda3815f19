"""Records what real HF eager gives on this GPU, for the profile of the installed transformers.

    python scripts/record.py [--out ROOT] [--profile NAME]

--profile names another, such as a new GPU's. For FLA's profile it records the installed
flash-linear-attention.

It writes hashes into the package and a few whole results into tests/recorded. No value comes from
lastbit's own arithmetic. Each op's spec lists its trials.
"""

import argparse
import importlib.metadata
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import lastbit as lb
from lastbit import _core
from lastbit._base import files
from lastbit._base.arrays import to_numpy
from lastbit._base.profiles import DEFAULT_PROFILE, FLA_PROFILE
from lastbit._evidence import fla, headline, recorded
from lastbit._evidence.trials import Trial
from lastbit._ops.registry import MODES, SPEC_OF_MODE

# Kept whole, so that a failure can say which element is off, and by how much.
WHOLE = (
    Trial("rope", {"tokens": 3, "heads": 2, "key_heads": 1, "rotary_size": 32}),
    Trial("prefill", {"tokens": 70, "key_size": 64}, {"output_final_state": False}),
    Trial(
        "decode",
        {"tokens": 2, "key_size": 64, "dtype": "float32", "with_state": True},
        {"output_final_state": False},
    ),
    Trial("inverse", {"count": 1}),
)


def trials(profile: str) -> Iterator[tuple[Trial, bool]]:
    """Each trial, and whether it is large."""
    if profile == FLA_PROFILE:
        yield from ((trial, trial is fla.LONG_PREFILL) for trial in fla.trials())
        return
    for op, mode in MODES.items():
        has_profiles = SPEC_OF_MODE[op].has_profiles and not mode.default_profile_only
        if profile == DEFAULT_PROFILE or has_profiles:
            yield from ((Trial(op, x.case, x.options), x.large) for x in mode.recorded)
    if profile == DEFAULT_PROFILE:
        for tokens, large in ((headline.CPU_TOKENS, False), (headline.GPU_TOKENS, True)):
            yield from ((trial, large) for trial in headline.trials(tokens).values())


def held_fla(trial: Trial, inputs: dict[str, object]) -> tuple[object, ...]:
    with fla.l2norm_held():
        return fla.results(trial, inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1])
    parser.add_argument("--profile", choices=_core.profiles, default=lb.profile_for())
    options = parser.parse_args()
    root, profile = options.out, options.profile
    answer = held_fla if profile == FLA_PROFILE else Trial.eager
    packages = fla.PACKAGES if profile == FLA_PROFILE else ("transformers",)
    entries = [
        vars(trial)
        | {
            "large": large,
            "results": [recorded.digest([x]) for x in answer(trial, trial.inputs("cuda"))],
        }
        for trial, large in trials(profile)
    ]
    versions = {
        "gpu": torch.cuda.get_device_name(),
        **{name: importlib.metadata.version(name) for name in packages},
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
    }
    header = json.dumps(recorded.FORMAT | {"profile": profile, "versions": versions})
    text = f'{header[:-1]}, "entries": [\n' + ",\n".join(map(json.dumps, entries)) + "\n]}\n"
    files.write_text(root / f"notebooks_bindings/lastbit/_evidence/recordings/{profile}.json", text)

    if profile == DEFAULT_PROFILE:
        whole = {json.dumps(vars(t)): to_numpy(t.eager(t.inputs("cuda"))[0]) for t in WHOLE}
        with files.replacing(root / "tests/recorded/results.npz") as path, path.open("wb") as file:
            np.savez_compressed(file, **whole)
    print(f"recorded {len(entries)} trials of {profile}: {versions}")


if __name__ == "__main__":
    main()
