"""What the installed package holds, and that it works with its required dependencies alone."""

import importlib.metadata
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import lastbit

SOURCE = Path(__file__).parents[3] / "notebooks_bindings" / "lastbit"
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, transformers=None)\n"

installed = pytest.mark.skipif(
    Path(lastbit.__path__[0]).resolve() == SOURCE.resolve(),
    reason="lastbit is imported from the checkout, not from a wheel",
)


@pytest.fixture
def run(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@installed
def test_the_wheel_holds_the_package_one_module_and_the_headers_and_nothing_else():
    wanted = {
        path.relative_to(SOURCE.parent).as_posix()
        for path in SOURCE.rglob("*")
        if path.suffix in {".py", ".pyi", ".json", ".typed"}
    }
    wanted.add("lastbit/_core" + sysconfig.get_config_var("EXT_SUFFIX"))
    root = SOURCE.parents[1]
    wanted |= {f"lastbit/{path.relative_to(root)}" for path in root.glob("include/**/*.h*")}
    held = {
        str(path)
        for path in importlib.metadata.files("lastbit")
        if path.suffix != ".pyc" and path.parts[0] != ".." and "dist-info" not in path.parts[0]
    }
    assert held == wanted


@installed
def test_the_command_the_module_and_the_metadata_have_one_version(run):
    version = importlib.metadata.version("lastbit")
    assert lastbit.__version__ == version
    assert (
        run(Path(sysconfig.get_path("scripts"), "lastbit"), "--version") == f"lastbit {version}\n"
    )


def test_importing_brings_in_nothing_heavy(run):
    loaded = run(sys.executable, "-c", "import sys, lastbit; print(*sys.modules)").split()
    assert "lastbit._core" in loaded
    assert not {"torch", "transformers", "matplotlib"} & set(loaded)


def test_every_public_name_exists():
    assert {*lastbit._LAZY, *lastbit._LAZY_MODULES} <= set(lastbit.__all__)
    assert all(hasattr(lastbit, name) for name in lastbit.__all__)


def test_without_torch_all_but_two_names_import(run):
    code = WITHOUT_TORCH + "from lastbit import *; print(*dir())"
    assert set(lastbit.__all__) - set(run(sys.executable, "-c", code).split()) == {
        "capture",
        "patch",
    }
