"""What `dir()`, `help()` and `--help` show a user."""

import inspect
import pickle
import pydoc
import re

import pytest

import lastbit as lb
from lastbit import _cli

MODULES = [lb, lb.cases, lb.oracle, lb.simulate, lb.checker, lb.checker.adapters, lb.studies]
MEMBERS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_dir_lists_the_public_names_alone(module):
    assert dir(module) == sorted(module.__all__)


def test_help_names_no_private_module():
    def private_paths(member):
        text = pydoc.render_doc(member, renderer=pydoc.plaintext)
        return set(re.findall(r"lastbit[\w.]*\._\w+", text))

    assert {name: paths for name, x in MEMBERS.items() if (paths := private_paths(x))} == {}


def test_every_public_name_has_a_docstring():
    # A dataclass or a named tuple that has none is given its signature as one.
    bare = [name for name, x in MEMBERS.items() if re.match(r"$|\w+\(\w+[,:]", x.__doc__ or "")]
    assert bare == []


def test_a_public_name_is_still_pickled_by_its_name():
    assert [name for name, x in MEMBERS.items() if pickle.loads(pickle.dumps(x)) is not x] == []


def help_of(command, capsys):
    with pytest.raises(SystemExit):
        _cli.main([*command.split(), "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("command", ["check", "cases export", "report"])
def test_flags_that_mean_the_same_are_spelled_the_same(command, capsys):
    text = help_of(command, capsys)
    for flag in ("--cases PATH", "--config PATH", "--seed N"):
        assert flag in text
    assert "--case " not in text
