"""The checker on functions in a shared library, built against the header that the package ships."""

import ctypes
import json
import subprocess
from pathlib import Path

import pytest

import lastbit as lb
from lastbit._cli import main
from lastbit.checker import _c_function
from lastbit.checker._ops import OPS

EXAMPLE = Path(__file__).parents[3] / "examples" / "kernel" / "mine.c"
QUIET = {"dtypes": "float32", "save_to": False, "progress": False, "quick": True}

FAULTY = r"""
#include "%s"
int null_at_32(const lastbit_tri_inverse_call* call) {
  if (call->l->shape[2] == 32) *(volatile int*)0 = 0;
  return my_tri_inverse(call);
}
int one_too_many(const lastbit_tri_inverse_call* call) {
  *at(call->inverse, call->l->shape[0], 0, 0) = 0;
  return my_tri_inverse(call);
}
int idle(const lastbit_tri_inverse_call* call) { return 0; }
int fussy(const lastbit_tri_inverse_call* call) {
  if (call->size != sizeof *call) abort();
  if ((size_t)call->l->data %% 64 || (size_t)call->inverse->data %% 64)
    abort();
  return my_tri_inverse(call);
}
"""


def compiled(folder, source, *flags):
    (folder / "source.c").write_text(source)
    command = ["cc", "-O1", f"-I{lb.get_include()}", *flags, "source.c", "-lm"]
    subprocess.run(command, cwd=folder, check=True)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    compiled(folder, FAULTY % EXAMPLE, "-shared", "-fPIC", "-o", "libmine.so")
    return folder / "libmine.so"


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("rope", {"supports": "model_layout", "sizes": 16}),
        ("rope_tables", {"supports": ("linear", "partial_width")}),
        ("gated_delta_rule", {"supports": ("grouped_heads", "scale"), "sizes": [(16, 8)]}),
        ("tri_inverse", {"supports": "strides", "sizes": 16}),
    ],
)
def test_the_example_is_sound(library, op, options):
    verdict = lb.check(op, f"{library}:my_{op}", **QUIET | options)
    verdict.assert_ok()
    assert verdict.invariance["batching"]
    assert "odd_sizes" in verdict.not_tested


def test_the_command_finds_the_library_here_and_the_op_in_the_name(library, monkeypatch, capsys):
    monkeypatch.chdir(library.parent)
    assert main(["check", "libmine.so:my_tri_inverse", "--sizes", "16", "--json", "-"]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert "it returned 1: FP32 only" in finding["evidence"]
    assert "dtypes=['float32']" in finding["evidence"]
    assert main(["check", "libmine.so:absent", "--op", "rope"]) == 2
    assert 'extern "C"' in capsys.readouterr().err
    assert main(["check", "libabsent.so:my_rope"]) == 2
    assert "wanted a library that loads" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("symbol", "words"),
    [
        ("null_at_32", "Segmentation fault"),
        ("one_too_many", "wrote beyond the ends"),
        ("idle", "nan"),
    ],
)
def test_the_faults_of_c_are_found(library, symbol, words):
    verdict = lb.check("tri_inverse", f"{library}:{symbol}", sizes=(16, 32), **QUIET)
    assert verdict.exit_code == 1
    assert words in verdict.findings[0].evidence


def test_the_size_and_the_alignment_are_as_promised(library):
    lb.check("tri_inverse", f"{library}:fussy", sizes=17, **QUIET).assert_ok()


def test_python_and_the_compiler_agree_on_every_field(tmp_path):
    names = ["call_config", *(f"{op}_call" for op in OPS)]
    structs = {f"lastbit_{name}": _c_function._struct(name) for name in names}
    claims = []
    for name, struct in (structs | {"lastbit_array": _c_function._CArray}).items():
        claims.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        for field, _ in struct._fields_:
            claims.append(f"offsetof({name}, {field}) == {getattr(struct, field).offset}")
    lines = [f'_Static_assert({claim}, "");' for claim in claims]
    compiled(tmp_path, "\n".join(["#include <lastbit/kernel.h>", *lines]), "-c")
