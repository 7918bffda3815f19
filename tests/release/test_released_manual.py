"""The released manual's Python examples still run."""

import re
import sys
import types

import pytest

from released import RELEASE, ROOT


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", sorted(RELEASE.glob("manual/*.md")), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    released = blocks(page)
    assert released
    for current in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        if blocks(current)[: len(released)] == released:
            pytest.skip(f"the test of today's {current.name} runs the same examples")

    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for number, block in enumerate(released, 1):
        exec(compile(block, f"{page}, example {number}", "exec"), vars(module))
