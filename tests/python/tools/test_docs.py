"""The manual's examples run, its excerpts are current and its links lead somewhere.

A page's fenced blocks are taken from top to bottom, in a new folder:

    python          is run, in one namespace for the whole page
    python NAME     is saved as that file
    text output     is what the Python block before it printed
    console         has commands after "$ ", which are run, and what they print

In what is printed, "..." stands for any text, and all white space is alike.
"""

import doctest
import re
import shlex
import subprocess
import sys
import textwrap
import types
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CPP_EXAMPLE = ROOT / "examples" / "cpp" / "main.cpp"


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, language):
    return [t for t in parse(page) if t.type == "fence" and t.info.split()[:1] == [language]]


def each_page(language=None):
    pages = [page for page in PAGES if language is None or blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def assert_shows(shown, printed):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(shown, printed, flags), f"It printed:\n{printed}"


def run_console(text):
    lines = text.splitlines(keepends=True)
    python = shlex.quote(sys.executable)
    script = [f'{name}() {{ {python} -m {name} "$@"; }}\n' for name in ("lastbit", "pytest")]
    script += [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    result = subprocess.run(["bash", "-c", "".join(script)], stdout=subprocess.PIPE, text=True)
    assert_shows("".join(line for line in lines if not line.startswith("$ ")), result.stdout)


@each_page("python")
def test_the_examples_run_from_top_to_bottom(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    printed = ""
    for block in (token for token in parse(page) if token.type == "fence"):
        match block.info.split():
            case ["python"]:
                above = "\n" * (block.map[0] + 1)  # so that a traceback shows the page's own line
                exec(compile(above + block.content, page, "exec"), vars(module))
                printed = capsys.readouterr().out
            case ["python", name]:
                Path(name).write_text(block.content, encoding="utf-8")
            case ["text", "output"]:
                assert_shows(block.content, printed)
            case ["console"]:
                run_console(block.content)


def test_the_cpp_blocks_are_excerpts_of_the_example():
    excerpts = [block.content for page in PAGES for block in blocks(page, "cpp")]
    assert excerpts
    source = CPP_EXAMPLE.read_text(encoding="utf-8")
    for excerpt in excerpts:
        for paragraph in excerpt.strip("\n").split("\n\n"):
            assert paragraph in source or textwrap.indent(paragraph, "  ") in source


def anchors(page):
    """As GitHub makes them."""
    tokens = parse(page)
    titles = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def resolves(link, page):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    if url.fragment and target.suffix == ".md" and target.exists():
        return unquote(url.fragment) in anchors(target)
    return target.exists()


@each_page()
def test_relative_links_resolve(page):
    inline = [child for token in parse(page) for child in token.children or ()]
    links = [
        t.attrs.get("href") or t.attrs["src"] for t in inline if t.type in {"link_open", "image"}
    ]
    assert [link for link in links if not resolves(link, page)] == []
