"""Records real HF's RoPE tables on a Hopper GPU, as hashes, with the frequencies that made them.

    python scripts/record_rope_tables.py > tests/recorded/rope_tables.json

tests/python/ops/test_rope_tables_recorded.py holds the CPU twin to them.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "python"))

import hf_rotary
from rope_configs import SPELLINGS, digest, hard_positions

# A config, a layer type and a length. Past 105615 radians CUDA reduces an angle in another way.
CASES = [
    ("default", None, 2**40),
    ("llama3", None, 2**17),
    ("yarn untruncated", None, 2**17),
    ("dynamic, partial", None, 50000),
    ("longrope", None, 2**17),
    ("adjacent", None, 8192),
    ("proportional", "full_attention", 2**18),
    ("M-RoPE in blocks, adjacent", None, 2**15),
    ("M-RoPE interleaved", None, 2**18),
]
TOKENS = 1000


def records(device: str) -> Iterator[dict[str, Any]]:
    for name, layer_type, length in CASES:
        module = hf_rotary.build(SPELLINGS[name])[1].to(device)
        positions = torch.from_numpy(hard_positions(SPELLINGS[name], length, TOKENS)).to(device)
        hashes = {}
        for dtype in ("bfloat16", "float16", "float32"):
            tables = hf_rotary.tables(module, positions, getattr(torch, dtype), layer_type)
            hashes[dtype] = digest(torch.stack(tables).cpu().view(torch.uint8).numpy())
        inv_freq = hf_rotary.inv_freq(module, layer_type).cpu().numpy().astype("<f4")
        case = {"config": name, "layer_type": layer_type, "length": length, "tokens": TOKENS}
        yield {**case, "sha256": hashes, "inv_freq": inv_freq.tobytes().hex()}


if __name__ == "__main__":
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
        sys.exit("found no Hopper GPU, and wanted one to record on")
    transformers.logging.set_verbosity_error()
    recording = {
        "format": "lastbit-recorded-rope-tables",
        "version": 1,
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "cases": list(records("cuda")),
    }
    print(json.dumps(recording, indent=1))
