import sys

import pytest
from hypothesis import settings

import lastbit
from lastbit import _core

# Whenever FLA imports, HF's models call it in place of the eager rule that tests compare with.
sys.modules["fla"] = None

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def why_no_gpu():
    import torch

    if not torch.cuda.is_available():
        return "no GPU"
    if not _core.built_with_cuda:
        return "lastbit was built without CUDA"
    if torch.cuda.get_device_capability()[0] != 9:
        return "the GPU is not a Hopper"
    return None


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail if the GPU tests cannot run")


def pytest_report_header():
    kind = "with CUDA" if _core.built_with_cuda else "CPU-only"
    return f"lastbit {lastbit.__version__}, {kind}, from {lastbit.__path__[0]}"


def pytest_collection_modifyitems(config, items):
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    reason = why_no_gpu() if on_gpu else None
    if reason and config.getoption("--require-gpu"):
        raise pytest.UsageError(f"--require-gpu: {reason}")
    for item in on_gpu if reason else ():
        item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """For what must hold of the twin and of the kernel alike."""
    return request.param
