"""Where the frozen release lies. Nothing in that folder is ever edited."""

from pathlib import Path

RELEASE = Path(__file__).parent / "0.1.0"
