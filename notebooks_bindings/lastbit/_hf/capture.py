"""Saves what an HF model's layers hand to RoPE, to the rule and to the ops around them."""

import functools
import inspect
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeAlias
from urllib.parse import quote

from torch import Tensor
from torch.nn import Module

from lastbit._base.eager import body_of
from lastbit._base.files import make_folder
from lastbit._base.foreign import Foreign, Keywords
from lastbit._evidence import case_file
from lastbit._evidence.case_file import Case, PathLike
from lastbit._evidence.runs import RESULTS
from lastbit._ops.registry import SPECS
from lastbit._ops.rope.operators import Recipe

from .capture_positions import TableOrigins
from .patch.binding import Binder, is_bound
from .patch.gdn_swap import is_rule, is_rule_or_kda
from .patch.layer import POLICIES, Layers, Policy
from .patch.rope_swap import RopeSwap, is_rope
from .patch.sketch import sketch_of
from .patch.swap import Record, StaysEager, Swap

Found: TypeAlias = tuple[dict[str, object], dict[str, object]]
"""A case's inputs and notes."""
Reader: TypeAlias = Callable[..., Found | None]

_ROPE_ARRAYS = ("q", "k", "cos", "sin")


def _read_rope(tester: RopeSwap, *args: object, **keywords: object) -> Found | None:
    """The recipe is found as `lastbit.patch` finds it, by testing the function on a CPU."""
    given = tester.__signature__.bind(*args, **keywords).arguments
    tensors = {k: x.detach().cpu() for k, x in given.items() if isinstance(x, Tensor)}
    others = {k: x for k, x in given.items() if k not in tensors}
    try:
        if not tensors or not all(isinstance(x, int | str | None) for x in others.values()):
            raise StaysEager("its arguments are not those of a known form")
        plan = tester.plan_for(sketch_of(tensors, others), None)
    except StaysEager as reason:
        if tensors.keys() >= {*_ROPE_ARRAYS}:
            inputs = {name: tensors[name] for name in _ROPE_ARRAYS}
            return inputs | {"unsqueeze_dim": given.get("unsqueeze_dim", 1)}, {"recipe": None}
        warnings.warn(f"lastbit.capture leaves out {tester.title}: {reason}", stacklevel=1)
        return None

    rotations: list[dict[str, object]] = []

    def rotate(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        rotations.append({"q": q, "k": k, "cos": cos, "sin": sin})
        return q, k

    plan._replace(halved=False).apply(tensors, rotate)
    found = Recipe(*plan.recipe)._asdict() | {"halved": plan.halved}
    usual = Recipe()._asdict() | {"halved": False}
    recipe = {name: x for name, x in found.items() if x != usual[name]}
    return rotations[0] | {"unsqueeze_dim": plan.unsqueeze_dim}, {"recipe": recipe}


def _read_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **keywords: object
) -> Found | None:
    inputs: dict[str, object] = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    inputs["initial_state"] = keywords.get("initial_state")
    inputs["use_qk_l2norm_in_kernel"] = keywords.get("use_qk_l2norm_in_kernel", False)
    if keywords.get("cu_seqlens") is not None:
        inputs["cu_seqlens"] = keywords["cu_seqlens"]
    return inputs, {"recipe": {}}


class _Site(NamedTuple):
    """Where a layer looks an op up: in its module or, for older releases' rules, on itself."""

    namespace: Keywords
    name: str

    def reader(self) -> tuple[str, Reader]:
        if not is_rope(self.name):
            return "gated_delta_rule", _read_rule
        function = body_of(self.namespace[self.name])
        tester = RopeSwap(function.body if isinstance(function, Swap) else function, Record())
        return "rope", functools.partial(_read_rope, tester)


def _sites(layer: Module, with_kda: bool) -> Iterator[_Site]:
    wanted = is_rule_or_kda if with_kda else is_rule
    forward = inspect.unwrap(type(layer).forward)
    for name in getattr(getattr(forward, "__code__", None), "co_names", ()):
        if is_rope(name) or wanted(name) or is_rule(f"torch_{name}"):
            if name in vars(layer) and getattr(layer, name) is not vars(layer)[name]:
                raise ValueError(f"model: got one whose {name} is patched, wanted the patch undone")
            namespace = vars(layer) if name in vars(layer) else forward.__globals__
            if callable(namespace.get(name)):
                yield _Site(namespace, name)


def _write_results(file: Path, arrays: dict[str, Tensor]) -> None:
    make_folder("directory", file.parent)
    case_file.write_tensors(file, arrays)


class _Recorder:
    """HF's functions are shared by every model of a family, so hooks tell whose call it is."""

    def __init__(self, directory: Path, calls: int, results: bool) -> None:
        self.directory, self.calls, self.results = directory, calls, results
        self.paths: list[Path] = []
        self.counts: Counter[str] = Counter()
        self.running = threading.local()
        self.origins = TableOrigins()

    def labels(self) -> list[str | None]:
        """Those of the layers that this thread is in. DeepSeek's attention holds others."""
        labels: list[str | None] = vars(self.running).setdefault("labels", [])
        return labels

    @contextmanager
    def watching(self, layer: Module, label: str) -> Iterator[None]:
        def enter(module: Module, _: object) -> None:
            self.labels().append(label if module is layer else None)  # a copy keeps these hooks

        def leave(*_: object) -> None:
            del self.labels()[-1:]

        with (
            layer.register_forward_pre_hook(enter),
            layer.register_forward_hook(leave, always_call=True),
        ):
            yield

    def save(self, op: str, read: Reader) -> Case | None:
        label = next(reversed(self.labels()), None)
        if label is None:
            return None
        stem = f"{quote(label, safe='')}.{op}"
        number = self.counts[stem]
        self.counts[stem] += 1
        if number < self.calls and (found := read()):
            case = Case(op, f"{label}, call {number}" if number else label, *found)
            path = self.directory / f"{stem}.{number}.safetensors"
            self.paths.append(case_file.write(path, case))
            self.results_file().unlink(missing_ok=True)  # of an earlier capture
            return case
        return None

    def results_file(self) -> Path:
        """That of the latest case."""
        return self.directory / RESULTS / self.paths[-1].name

    def save_results(self, case: Case, returned: Foreign, file: Path) -> None:
        """Of a RoPE only if it returns q and k whole, as the case holds them."""
        arrays = {"out": returned[0]}
        if case.op == "rope":
            arrays = dict(zip("qk", returned if isinstance(returned, tuple) else (), strict=False))
            if [x.shape for x in arrays.values()] != [case.inputs[name].shape for name in "qk"]:
                return
        _write_results(file, arrays)

    def save_positions(self, case: Case, arguments: tuple[object, ...]) -> bool:
        """Saves a call of RoPE again, with the positions that its tables came from."""
        found = self.origins.case(case, arguments)
        return bool(found and self.save("rope_positions", lambda: found))

    def save_layer_op(
        self,
        op: str,
        inputs: dict[str, object],
        options: dict[str, object],
        results: dict[str, Tensor],
    ) -> None:
        usual = inspect.signature(SPECS[op].oracle).parameters
        recipe = {name: x for name, x in options.items() if x != usual[name].default}
        if self.save(op, lambda: (inputs, {"recipe": recipe})) and self.results:
            _write_results(self.results_file(), results)

    @contextmanager
    def listening(self, site: _Site) -> Iterator[None]:
        original, (op, read) = site.namespace[site.name], site.reader()
        active = True

        @functools.wraps(original, updated=())
        def listener(*args: object, **keywords: object) -> object:
            # Before the call, which may overwrite the state.
            case = self.save(op, functools.partial(read, *args, **keywords)) if active else None
            files = [self.results_file()] if case else []
            if case and op == "rope" and self.save_positions(case, (*args, *keywords.values())):
                files.append(self.results_file())
            returned = original(*args, **keywords)
            if case and self.results:
                for file in files:
                    self.save_results(case, returned, file)
            return returned

        site.namespace[site.name] = listener
        try:
            yield
        finally:
            active = False
            if site.namespace.get(site.name) is listener:  # else another wrapper still holds it
                site.namespace[site.name] = original


def _listen_to_layer_ops(model: Module, recorder: _Recorder, undo: ExitStack) -> None:
    """A layer that is not patched is rewritten as by a patch that serves nothing."""
    serving_nothing = Policy(devices=())
    binder = Binder(Layers(serving_nothing, undo), Record(), undo)
    for layer in model.modules():
        if not is_bound(layer):
            binder.bind(layer)
    for title, reasons in serving_nothing.record.eager.items():
        warnings.warn(f"lastbit.capture leaves out ops of {title}: {reasons[0]}", stacklevel=4)
    for policy in {POLICIES[layer] for layer in model.modules() if layer in POLICIES}:
        policy.listeners.append(recorder.save_layer_op)
        undo.callback(policy.listeners.remove, recorder.save_layer_op)


@contextmanager
def capture(
    model: Module,
    directory: PathLike,
    *,
    calls: int = 1,
    results: bool = False,
    layer_ops: bool = False,
) -> Iterator[list[Path]]:
    """Saves each layer's RoPE and GDN inputs as case files while the block runs `model`.

    The model computes what it always does, other models are not recorded, and everything is put
    back at the end of the block. `lastbit.cases.load` and `lastbit report --cases` read the files.
    A case's `notes["recipe"]` says how the model departs from the defaults of lastbit's function.

    Args:
        model: An HF model, or any torch module that holds HF's layers.
        directory: Receives `<layer>.<op>.<call>.safetensors`, replacing files of those names.
        calls: How many calls of each layer to save. Under `generate` the first is the prefill.
        results: Also save what each call returned, in `results/` under the same name, for
            `lastbit.diff_captures`.
        layer_ops: Also save the calls of the convolution, the gates, the gated norm, the norms of q
            and k with their RoPE, RoPE from positions, and the rule with a gate for each channel.

    Yields:
        A list that grows with the path of each file written.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model: got {type(model).__name__}, wanted a torch module")
    if isinstance(calls, bool) or not isinstance(calls, int) or calls < 1:
        raise ValueError(f"calls: got {calls!r}, wanted an integer of 1 or more")
    for name, flag in (("results", results), ("layer_ops", layer_ops)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name}: got {flag!r}, wanted True or False")
    labels = {
        layer: name or type(layer).__name__
        for name, layer in model.named_modules()
        if list(_sites(layer, layer_ops))
    }
    if not labels:
        raise ValueError(
            f"model: got a {type(model).__name__}, wanted one with a layer whose forward calls "
            "one of HF's apply_rotary functions or its gated delta rule"
        )
    make_folder("directory", Path(directory))
    recorder = _Recorder(Path(directory), calls, results)
    with ExitStack() as undo:
        if layer_ops:
            _listen_to_layer_ops(model, recorder, undo)
            recorder.origins.watch(model, undo)
        sites: dict[tuple[int, str], _Site] = {}
        for layer, label in labels.items():
            undo.enter_context(recorder.watching(layer, label))
            sites |= {(id(x.namespace), x.name): x for x in _sites(layer, layer_ops)}
        for site in sites.values():
            undo.enter_context(recorder.listening(site))
        yield recorder.paths
    if not recorder.paths:
        warnings.warn("lastbit.capture saved nothing in its block", stacklevel=3)
