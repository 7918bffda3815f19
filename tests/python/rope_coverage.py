"""Walks the RoPE functions of the installed transformers and finds the recipe of each.

Run as a script, it rewrites docs/rope-coverage.md.
"""

import ast
import functools
import importlib
import inspect
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from types import MethodType, SimpleNamespace

import torch
import transformers

from lastbit._hf.patch import forms, sketch
from lastbit._hf.patch.rope_swap import RopeSwap, is_rope
from lastbit._hf.patch.swap import Record, StaysEager
from lastbit._ops.rope.operators import Recipe

PAGE = Path(__file__).parents[2] / "docs" / "rope-coverage.md"
RELEASE = ".".join(transformers.__version__.split(".")[:2])
DTYPES = [
    (torch.bfloat16, torch.bfloat16),
    (torch.bfloat16, torch.float32),
    (torch.float16, torch.float16),
    (torch.float32, torch.float32),
]
"""Those of q and k, and of the tables."""

B, H, S, D = 2, 6, 19, 32

# What the search cannot say: why it fails.
CAUSES = {
    "pe_audio": "It adds the two products with `sum`, which starts from +0, so no result is -0.",
    "musicflamingo": "It computes in FP64.",
    "vjepa2": "It takes positions, and computes its angles in the dtype of q.",
    "edgetam_video": "q and k have tables of their own, and only some of k's tokens turn.",
}


@dataclass
class Family:
    """Functions whose code is the same, helpers included."""

    module: str
    owner: str | None
    name: str
    folders: list[str] = field(default_factory=list)

    def __str__(self):
        return f"{self.folders[0]}.{self.name}"

    @functools.cached_property
    def swap(self):
        module = importlib.import_module(self.module)
        if self.owner is None:
            return RopeSwap(getattr(module, self.name), Record())
        function = getattr(getattr(module, self.owner), self.name)
        if "self" in inspect.signature(function).parameters:
            function = MethodType(function, SimpleNamespace(num_heads=H, head_size=D))
        return RopeSwap(function, Record())


def _calls(node):
    functions = (call.func for call in ast.walk(node) if isinstance(call, ast.Call))
    return {getattr(function, "id", getattr(function, "attr", "")) for function in functions}


def _code_of(node, helpers):
    """Without its docstring, decorators and annotations."""
    body = node.body[1:] if ast.get_docstring(node) else node.body
    parts = [node.name, *(argument.arg for argument in node.args.args)]
    parts += [ast.unparse(statement) for statement in (*node.args.defaults, *body)]
    called = sorted(_calls(node) & helpers.keys() - {node.name})
    return (*parts, *(_code_of(helpers[name], helpers) for name in called))


def _used_functions(tree):
    """Those that a class calls. A few folders hold a copy that nothing calls."""
    helpers = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    called = set().union(*map(_calls, classes))
    called.update(*(_calls(helpers[name]) for name in called & helpers.keys() if not is_rope(name)))
    for owner, nodes in [(None, tree.body), *((node.name, node.body) for node in classes)]:
        for node in nodes:
            if isinstance(node, ast.FunctionDef) and is_rope(node.name) and node.name in called:
                yield owner, node.name, _code_of(node, helpers)


@functools.cache
def families():
    found = {}
    for path in sorted(Path(transformers.__path__[0]).glob("models/*/modeling_*.py")):
        source = path.read_text(encoding="utf-8")
        if "def apply_rotary" not in source and "_apply_rotary" not in source:
            continue
        module = f"transformers.models.{path.parent.name}.{path.stem}"
        for owner, name, code in _used_functions(ast.parse(source)):
            found.setdefault(code, Family(module, owner, name)).folders.append(path.parent.name)
    return list(found.values())


def _shapes(folder):
    """Shapes by role, to be tried in turn. A function that can rotate part of a head is made to."""
    heads_first = {"q": (B, H, S, D), "k": (B, H // 2, S, D), "v": (B, H // 2, S, D)}
    heads_last = {"q": (B, S, H, D), "k": (B, S, H // 2, D)}
    others = {"positions": (B, S), "sin_cos": (1, 1, S, D), "cos_sin": (2, S, 1, 1, D)}

    def call(rotated, table):
        return rotated | dict.fromkeys(("cos", "sin", "turns"), table) | others

    if folder == "muse_glimmer_assistant":
        yield call(heads_first | {"q": (B, H, 5, D)}, (B, S, D))
    for width in (12, D, D // 2):
        if folder == "dinov3_vit":
            yield call(heads_first, (S - 5, width))
        yield call(heads_first, (B, S, width))
        yield call(heads_last, (B, S, width))
        yield call({"q": (S, H, D), "k": (S, H, D)}, (S, width))
        yield call(heads_first, (S, width))
        yield call(heads_last, (S, 1, width))
        yield call(heads_last, (S, width))
    yield call({"q": (B, S, H * D)}, ())


def _arguments(family, shapes, dtypes, device, values, seed):
    generator = torch.Generator().manual_seed(seed)
    arguments = {}
    for name, parameter in inspect.signature(family.swap).parameters.items():
        role = forms.ROLES.get(name)
        if role not in shapes or (role == "positions" and parameter.default is None):
            continue
        rotated = role in forms.ROTATED
        special = {"turns": torch.complex64, "positions": torch.int64}
        dtype = special.get(role, dtypes[0] if rotated else dtypes[1])
        x = sketch.draw(values, shapes[role], dtype, rotated, generator).to(device)
        if rotated and shapes[role][:2] in ((B, H), (B, H // 2)):  # as a projection leaves it
            x = x.transpose(1, 2).contiguous().transpose(1, 2)
        arguments[name] = x.requires_grad_(rotated)
    return arguments


def example_maker(family, dtypes, device="cpu"):
    """make(values, seed) gives arguments that the function takes; None if no shapes fit it."""
    for shapes in _shapes(family.folders[0]):
        make = functools.partial(_arguments, family, shapes, dtypes, device)
        arguments = make(sketch.VALUES[0], 0)
        try:
            result = family.swap.body(**arguments)
        except (RuntimeError, TypeError, IndexError, ValueError, KeyError):
            continue
        if (result[0] if isinstance(result, tuple) else result).shape == shapes["q"]:
            return make
    return None


def plan_of(family, dtypes, device="cpu"):
    """The plan that `lastbit.patch` would use, or StaysEager."""
    make = example_maker(family, dtypes, device)
    if make is None:
        raise StaysEager("its arguments are not those of a known form")
    return family.swap.plan_for(sketch.sketch_of(make(sketch.VALUES[0], 0), {}), None)


def refusal_of(family, all_dtypes=DTYPES):
    try:
        for dtypes in all_dtypes:
            plan_of(family, dtypes)
    except StaysEager as refusal:
        return str(refusal)
    return None


def _keywords(plan):
    changed = {k: x for k, x in plan.recipe._asdict().items() if x != Recipe._field_defaults[k]}
    text = ", ".join(f"{name}={x!r}".replace("'", '"') for name, x in changed.items())
    return f"`{text}`" if text else "defaults"


def _row(family):
    narrow, wide = (plan_of(family, dtypes) for dtypes in DTYPES[:2])
    notes = [forms.FORMS[narrow.form].__doc__, narrow.halved and "the first half of each table"]
    same = narrow.recipe == wide.recipe
    return (
        _keywords(narrow),
        "the same" if same else _keywords(wide),
        "; ".join(filter(None, notes)),
    )


def _members(group):
    by_name = defaultdict(list)
    for family in group:
        by_name[family.name] += family.folders
    lists = (f"`{name}`: {', '.join(sorted(folders))}" for name, folders in sorted(by_name.items()))
    return "<br>".join(lists)


def folders():
    """All that call a RoPE function, and those whose every function has a recipe."""
    every = {folder for family in families() for folder in family.folders}
    return every, every.difference(*(f.folders for f in families() if refusal_of(f)))


def page():
    every, covered = folders()
    rows, missing = defaultdict(list), []
    for family in families():
        if refusal := refusal_of(family):
            missing.append(f"| {_members([family])} | {CAUSES.get(family.folders[0], refusal)} |")
        else:
            rows[_row(family)].append(family)
    ordered = sorted(rows.items(), key=lambda row: -sum(len(f.folders) for f in row[1]))
    lines = [f"| {' | '.join(cells)} | {_members(group)} |" for cells, group in ordered]
    return TEXT.format(
        release=RELEASE,
        every=len(every),
        covered=len(covered),
        rows="\n".join(lines),
        missing="\n".join(missing),
    )


TEXT = """\
# RoPE coverage

In transformers {release}, {every} model folders call a RoPE function of their own. In
**{covered}** of them `lb.rope` has a recipe for every such function, and [`lb.patch`](patch.md)
swaps it in.

A recipe matches when the results and the gradients have all of eager's bits, signs of zero
included. The inputs hold ordinary values, sums that cancel, zeros, underflow and overflow, in BF16
(with BF16 and with FP32 tables), FP16 and FP32. Functions whose code is the same, helpers included,
are run once. `python tests/python/rope_coverage.py` writes this page on a CPU, and a test fails if
it is out of date.

## Recipes

The keywords are those of `lb.rope` for BF16 q and k. Set `unsqueeze_dim` to the head axis.

| With BF16 tables | With FP32 tables | The call | Functions |
|---|---|---|---|
{rows}

- The functions with a complex table have `rounding="complex"` on a GPU, where torch fuses one
  product into the sum. On a CPU torch fuses only in what its vector loops leave over, which depends
  on the shape and the thread count, so there `lb.patch` leaves them eager.
- The SAM 2 and SAM 3 video trackers also call their function with tables that it repeats over a
  longer k. No recipe does that, so those calls stay eager.
- diffusers' ERNIE-Image is `unsqueeze_dim=2, table="doubled", round_tables=True`, with FP32 tables
  of half the rotated width.

## Without a recipe

| Functions | Why |
|---|---|
{missing}
"""

if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
