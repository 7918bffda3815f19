"""Records what real HF eager gives on this GPU, for the profile of the installed transformers.

    python scripts/record.py [--out ROOT]

It writes hashes into the package and a few whole results into tests/recorded. No value comes from
lastbit's own arithmetic. The trials lie on each side of every threshold in docs/profiles.md.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers

import lastbit as lb
from lastbit._base import files
from lastbit._base.arrays import to_numpy
from lastbit._base.profiles import DEFAULT_PROFILE
from lastbit._evidence import headline, recorded
from lastbit._evidence.trials import Trial

DTYPES = ("bfloat16", "float16", "float32")
HEAD_SIZES = ((64, 64), (96, 192), (128, 128), (192, 96), (256, 256))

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


def gdn_trials() -> Iterator[Trial]:
    for op, tokens in (("prefill", 200), ("decode", 3)):
        for i, (keys, values) in enumerate(HEAD_SIZES):
            sizes = {"key_size": keys, "value_size": values, "with_state": True}
            yield Trial(
                op, {"tokens": tokens, "heads": 4, "key_heads": 2, "dtype": DTYPES[i % 3], **sizes}
            )
            # l2norm's sum changes order at 16 rows.
            for dtype in ("bfloat16", "float32"):
                yield Trial(op, {"tokens": 5, "heads": 3, "dtype": dtype, **sizes})
                yield Trial(op, {"tokens": 4, "heads": 4, "dtype": dtype, **sizes})
        for dtype in DTYPES:
            yield Trial(op, {"batch": 2, "tokens": tokens, "dtype": dtype, "l2norm": False})
        hard = {
            "tokens": 130 if op == "prefill" else 20,
            "heads": 4,
            "dtype": "float32",
            "with_state": True,
        }
        yield Trial(op, hard | {"similarity": 0.99, "decay": 1e-4, "beta_range": [0.9, 1.0]})
        yield Trial(op, hard | {"beta_range": [0.0, 2.0]})
        yield Trial(op, hard | {"decay": 40.0})
        # Subnormals, and zeros of both signs.
        yield Trial(op, hard | {"magnitude": 1e-39})
        yield Trial(op, hard | {"magnitude": 1e-44})
        yield Trial(op, hard | {"magnitude": 1e-44, "decay": 0.2, "tokens": 64})

    for tokens in (1, 63, 64, 65):
        yield Trial("prefill", {"tokens": tokens, "dtype": "float32", "with_state": True})
    # The solve changes order after 8 matrices, and the cumsum after 32.
    for heads, chunks in ((2, 4), (3, 3), (8, 4), (11, 3)):
        yield Trial(
            "prefill", {"tokens": 64 * chunks, "heads": heads, "key_size": 64, "decay": 0.1}
        )


def large_gdn_trials() -> Iterator[Trial]:
    """The cumsum changes order again after 32768 matrices."""
    for batch, heads in ((128, 256), (99, 331)):
        case = {"batch": batch, "heads": heads, "key_heads": 1, "tokens": 35, "key_size": 64}
        yield Trial("prefill", case | {"decay": 0.5}, {"output_final_state": False})


def other_trials() -> Iterator[Trial]:
    for op in ("rope", "rope_backward"):
        for dtype in DTYPES:
            case = {"batch": 2, "tokens": 33, "key_heads": 2, "dtype": dtype}
            yield Trial(op, case)
            yield Trial(op, case | {"rotary_size": 22, "angles": "lanes", "unsqueeze_dim": 2})
            yield Trial(op, case | {"table_dtype": "float32", "table_batch": 1, "rotary_size": 32})
            yield Trial(
                op,
                case
                | {
                    "magnitude": {"bfloat16": 1e-40, "float16": 1e-7}.get(dtype, 1e-45),
                    "rotary_size": 32,
                },
            )
    for count in (8, 9, 100):
        yield Trial("inverse", {"count": count})
        yield Trial("inverse", {"count": count, "similarity": 0.99, "beta_range": [0.9, 2.0]})
    for dtype in DTYPES:
        yield Trial("conv", {"batch": 2, "tokens": 50, "dtype": dtype})
        yield Trial("conv", {"tokens": 2, "width": 3, "dtype": dtype})
        yield Trial("conv", {"batch": 3, "tokens": 1, "dtype": dtype, "with_state": True})
    yield from headline.trials(headline.CPU_TOKENS).values()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1])
    root = parser.parse_args().out
    profile = lb.profile_for(transformers.__version__)
    small, large = list(gdn_trials()), list(large_gdn_trials())
    if profile == DEFAULT_PROFILE:
        small += other_trials()
        large += headline.trials(headline.GPU_TOKENS).values()

    entries = [
        vars(trial)
        | {
            "large": trial in large,
            "results": [recorded.digest([x]) for x in trial.eager(trial.inputs("cuda"))],
        }
        for trial in small + large
    ]
    versions = {
        "gpu": torch.cuda.get_device_name(),
        "transformers": transformers.__version__,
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
