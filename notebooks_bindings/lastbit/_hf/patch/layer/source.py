"""A function's syntax tree, proven to be the code that runs, and the way back to code."""

import ast
import functools
import linecache
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import TypeAlias, TypeVar

from ..swap import StaysEager

Found = TypeVar("Found")
Holes: TypeAlias = dict[str, ast.expr]

OPS = "_lastbit_ops"
"""The global through which rewritten code finds its layer's swaps."""

_VIEWS = ("transpose", "view", "reshape")
_PLAIN = (ast.Assign, ast.AnnAssign, ast.If, ast.For, ast.Expr, ast.Return, ast.Raise, ast.Assert)
_HIDDEN_FLOW = (ast.Lambda, ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def _compiled(module: ast.Module, like: CodeType) -> CodeType | None:
    """The whole file is compiled, because its imports change a function's bytecode."""
    whole = compile(module, like.co_filename, "exec", dont_inherit=True)
    place = (like.co_name, like.co_firstlineno)
    return next((x for x in codes_in(whole) if (x.co_name, x.co_firstlineno) == place), None)


@functools.cache
def rewritten(function: FunctionType, edit: Callable[["Tree"], Found]) -> tuple[CodeType, Found]:
    """The code of `function` after `edit` has changed its tree, and what `edit` returned."""
    code = function.__code__
    try:
        module = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except SyntaxError:
        module = ast.parse("")
    if _compiled(module, code) != code:
        raise StaysEager("its source is missing, or is not the code that runs")
    definition = next(
        node
        for node in ast.walk(module)
        if isinstance(node, ast.FunctionDef)
        and (node.decorator_list[0] if node.decorator_list else node).lineno == code.co_firstlineno
    )
    found = edit(Tree(definition))
    new = _compiled(ast.fix_missing_locations(module), code)
    assert new is not None
    return new, found


def last_name(node: ast.AST) -> str:
    """The name of a variable or of an attribute, and otherwise nothing."""
    return str(getattr(node, "id", getattr(node, "attr", "")))


def _fits(pattern: object, node: object, holes: Holes) -> bool:
    if isinstance(pattern, ast.Name) and pattern.id.endswith("_") and isinstance(node, ast.expr):
        holes[pattern.id[:-1]] = node
        return not isinstance(node, ast.Starred)
    if type(pattern) is not type(node):
        return False
    if isinstance(pattern, list) and isinstance(node, list):
        pairs = zip(pattern, node, strict=False)
        return len(pattern) == len(node) and all(_fits(x, y, holes) for x, y in pairs)
    if isinstance(pattern, ast.AST):
        return all(_fits(x, getattr(node, name), holes) for name, x in ast.iter_fields(pattern))
    return pattern == node


def match(node: ast.AST, *patterns: str) -> Holes | None:
    """What stands in `node` where the first pattern that fits has a hole. A hole is a name that
    ends with an underscore, as in "x_.sigmoid()"."""
    for pattern in patterns:
        holes: Holes = {}
        if _fits(ast.parse(pattern, mode="eval").body, node, holes):
            return holes
    return None


def child_called(node: ast.AST, arguments: int) -> str:
    """The name in `self.name(...)`, with that many plain arguments; empty for anything else."""
    if not isinstance(node, ast.Call) or node.keywords or len(node.args) != arguments:
        return ""
    if any(isinstance(x, ast.Starred) for x in node.args):
        return ""
    is_own = isinstance(node.func, ast.Attribute) and match(node.func.value, "self") is not None
    return last_name(node.func) if is_own else ""


def _hides_flow(node: ast.AST) -> bool:
    """Whether the node may change a tensor in place, or move values in a way that is not read."""
    if isinstance(node, ast.stmt):
        return not isinstance(node, _PLAIN)
    if isinstance(node, ast.keyword):
        return node.arg in ("out", "inplace")
    if isinstance(node, ast.Subscript):
        return isinstance(node.ctx, ast.Store)
    if isinstance(node, ast.Call):
        name = last_name(node.func)
        return name.endswith("_") or name in ("locals", "vars", "eval", "exec")
    return isinstance(node, _HIDDEN_FLOW)


class Tree:
    """A function of assignments, branches and loops, in which each use of a value can be found."""

    def __init__(self, definition: ast.FunctionDef) -> None:
        self.definition, self.body = definition, definition.body
        self.nodes = [node for statement in self.body for node in ast.walk(statement)]
        self.views: set[ast.AST] = set()
        """Those that `readers` has passed through."""
        if hidden := next(filter(_hides_flow, self.nodes), None):
            line = ast.unparse(hidden).partition("\n")[0]
            raise StaysEager(f"its values cannot be followed past `{line}`")
        self.parents = {
            child: node
            for node in (definition, *self.nodes)
            for child in ast.iter_child_nodes(node)
        }

    def calls(self, wanted: Callable[[str], bool]) -> list[ast.Call]:
        return [x for x in self.nodes if isinstance(x, ast.Call) and wanted(last_name(x.func))]

    def assignments(self) -> Iterator[tuple[ast.Assign, str]]:
        """Those to one variable, with its name."""
        for node in self.nodes:
            if isinstance(node, ast.Assign) and [*map(type, node.targets)] == [ast.Name]:
                yield node, last_name(node.targets[0])

    def after(self, statement: ast.AST) -> Iterator[ast.stmt]:
        """The statements that follow in its own block, and then in each block around that."""
        while statement is not self.definition:
            parent = self.parents[statement]
            for block in (getattr(parent, "body", []), getattr(parent, "orelse", [])):
                if statement in block:
                    yield from block[block.index(statement) + 1 :]
            if isinstance(parent, ast.For):  # whose body may run again
                yield parent
            statement = parent

    def uses(self, statement: ast.AST, name: str) -> Iterator[ast.Name]:
        """Each read of a variable that may get the value that it has after `statement`."""
        for later in self.after(statement):
            for node in ast.walk(later):
                if isinstance(node, ast.Name) and node.id == name and type(node.ctx) is ast.Load:
                    yield node
            if name in targets_of(later):
                return

    def _view_of(self, node: ast.AST) -> ast.AST | None:
        """The expression around `node`, if it only views it or takes it apart."""
        parent = self.parents[node]
        if isinstance(parent, ast.Attribute) and parent.attr in _VIEWS:
            call = self.parents[parent]
            return call if isinstance(call, ast.Call) and call.func is parent else None
        if isinstance(parent, ast.Subscript) and parent.value is node:
            indices = parent.slice.elts if isinstance(parent.slice, ast.Tuple) else [parent.slice]
            return parent if all(isinstance(x, ast.Slice | ast.Constant) for x in indices) else None
        if isinstance(parent, ast.Call) and parent.args[:1] == [node]:
            splits = match(parent.func, "torch.split", "torch.tensor_split") is not None
            return parent if splits else None
        return None

    def readers(self, values: Iterable[ast.AST]) -> set[ast.AST]:
        """Follows values through views and variables, to each expression that holds one of them
        where something else reads its elements."""
        found, waiting = set(), list(values)
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            while view := self._view_of(node):
                self.views.add(node := view)
            parent = self.parents[node]
            if names := targets_of(parent):
                uses = {use for name in names for use in self.uses(parent, name)} - seen
                seen |= uses
                waiting += uses
            elif not (isinstance(parent, ast.Attribute) and parent.attr == "shape"):
                found.add(node)
        return found

    def wrap(self, node: ast.AST, function: str) -> None:
        """Puts `function(node)` in the place of an expression."""
        assert isinstance(node, ast.expr)
        parent, call = self.parents[node], ast.copy_location(ast.Call(node, [], []), node)
        reroute(call, function, node)
        for name, child in ast.iter_fields(parent):
            if child is node:
                setattr(parent, name, call)
            elif isinstance(child, list) and node in child:
                child[child.index(node)] = call

    def begin_with(self, source: str) -> None:
        (statement,) = ast.parse(source).body
        for part in ast.walk(statement):
            ast.copy_location(part, self.definition)
        self.body.insert(0, statement)


def reroute(call: ast.Call, function: str, *first: ast.expr) -> None:
    """Makes `call` a call of `function`, with `first` before its own arguments."""
    call.func = ast.parse(function, mode="eval").body
    for part in ast.walk(call.func):
        ast.copy_location(part, call)
    call.args = [*first, *call.args]


def assign_call(statement: ast.Assign, function: str, *arguments: ast.expr) -> None:
    """Makes the value of `statement` a call of `function`."""
    statement.value = ast.copy_location(ast.Call(statement.value, [], []), statement.value)
    reroute(statement.value, function, *arguments)


def targets_of(statement: ast.AST) -> list[str]:
    """The variables that an assignment sets, or none if it sets anything else."""
    if not isinstance(statement, ast.Assign) or len(statement.targets) != 1:
        return []
    target = statement.targets[0]
    each = target.elts if isinstance(target, ast.Tuple) else [target]
    return [*map(last_name, each)] if all(isinstance(x, ast.Name) for x in each) else []
