"""Where the frozen release lies. Nothing in that folder is ever edited."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASE = Path(__file__).parent / "0.1.0"


def stored(name):
    return json.loads((RELEASE / name).read_bytes())
