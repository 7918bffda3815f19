"""Cases as files, for a back end that Python cannot call, and the verdict on its outputs."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lastbit import _core
from lastbit._base.arrays import FLOAT_DTYPES, Array, numpy_dtype, to_numpy
from lastbit._base.files import make_folder
from lastbit._base.foreign import Foreign, Keywords
from lastbit._base.host import in_default_environment, unwinding_on_signals
from lastbit._base.progress import Progress, reporting
from lastbit._evidence import case_file
from lastbit._evidence.case_file import Case, PathLike

from ._contract import EXACT_AS_FUNCTION
from ._grading.examination import Examination
from ._judge import judge
from ._op import Need, Op
from ._ops import OpLike, op_for, op_named
from ._saving import Saver, SaveTo
from ._trial import Arrays, Outcome, Trial
from ._user_cases import Cases, trial_in, user_trials
from ._verdict import Verdict

FORMAT = "lastbit-cases"
VERSION = 1
MANIFEST = "manifest.json"

_NEEDS_A_CALL = "files cannot show it"
_LIVE_FEATURES = ("strides", "model_layout", "large_offsets")


def _exported(op: Op) -> list[Trial]:
    """A file cannot refuse a case, so an optional feature must be declared. Nor has it strides, or
    several calls."""
    undeclared = [feature for feature in op.features if not op.requires(feature)]
    trials = {}
    for settings in (*op.singles, *op.crossings):
        kept = op.space.without(settings, undeclared)
        kept = {n: x for n, x in kept.items() if n not in ("layout", "split") and x != "sum"}
        if op.space.allows(kept):
            trial = op.case(kept, keep=True)
            trials[trial.name] = trial
    plain = op.case({}, keep=True)
    again = replace(plain, name=f"again-{plain.dtype}", family="again", control=plain.name)
    return [*trials.values(), replace(again, settings=None)]


def _described(arrays: Arrays, dtypes: Mapping[str, str] | None = None) -> Keywords:
    return {
        name: {"dtype": dtypes[name] if dtypes else x.dtype.name, "shape": list(x.shape)}
        for name, x in arrays.items()
        if isinstance(x, np.ndarray)
    }


def _write_case(op: Op, trial: Trial, folder: Path, stages: bool) -> Keywords:
    """Writes one case's files, and returns its entry in the manifest."""
    truth = op.reference(trial).truth
    recipe = op.contract.exact if isinstance(op.contract.exact, str) else op.eager_recipes[0]
    answers = {"oracle": truth, "twin": op.twin(trial, recipe)}
    if stages and (intermediates := op.stages(trial)):
        answers["stages"] = intermediates
    files = {kind: f"{kind}/{trial.name}.safetensors" for kind in ("inputs", *answers)}
    notes = {"trial": trial.notes(), "contract": op.contract.options()}
    case = Case(op.name, trial.name, trial.inputs, notes)
    case_file.write(folder / files["inputs"], case)
    for kind, arrays in answers.items():
        case_file.write_tensors(folder / files[kind], arrays)
    return {
        "name": trial.name,
        "files": files,
        "inputs": _described(trial.inputs),
        "options": {n: x for n, x in trial.inputs.items() if not isinstance(x, np.ndarray)},
        "outputs": _described(truth, {name: op.result_dtype(trial, name) for name in truth}),
        "twin": {"recipe": recipe, "promised": op.promises(trial, recipe)},
    }


@in_default_environment
def export_cases(
    op: OpLike,
    directory: PathLike,
    *,
    stages: bool = False,
    cases: Cases = (),
    progress: Progress = True,
    **contract: Foreign,
) -> Path:
    """Writes the suite into a new or empty folder, and returns the path of its manifest.

    Args:
        stages: Also write the intermediates of the chunked gated delta rule.
        contract: `check`'s keywords for a contract. Optional features are left out unless they are
            in `supports`.
    """
    checked = op_for(op, contract)
    if stages and checked.name != "gated_delta_rule":
        raise ValueError(f"stages: got True, wanted False for {checked.name}, which has none")
    for name in ("max_tokens", "token_multiple"):
        if value := getattr(checked.contract, name):
            raise ValueError(f"{name}: got {value}, wanted None: a back end feeds its own kernel")
    if checked.contract.exact == EXACT_AS_FUNCTION:
        raise ValueError(f"exact: got {EXACT_AS_FUNCTION!r}, wanted True or a recipe's name")
    for feature in set(checked.contract.supports) & set(_LIVE_FEATURES):
        raise ValueError(f"supports: got {feature!r}, wanted a feature that files can show")
    folder = Path(directory).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(
            f"directory: got {directory}, which is in use; wanted a new or empty one"
        )
    with reporting(progress, "exporting") as report:
        trials = _exported(checked) + user_trials(checked, cases)
        untested = checked.left_out() | _not_exported(checked)
        make_folder("directory's parent", folder.parent)
        with (
            unwinding_on_signals(),
            tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch,
        ):
            entries = []
            for trial in trials:
                entries.append(_write_case(checked, trial, Path(scratch), stages))
                if report:
                    report(len(entries) / len(trials))
            manifest = {
                "format": FORMAT,
                "version": VERSION,
                "lastbit": _core.version,
                "op": checked.name,
                "contract": checked.contract.options(),
                "not_tested": untested,
                "cases": entries,
            }
            Path(scratch, MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
            folder.mkdir(exist_ok=True)
            # The manifest goes last: a folder that has one is whole.
            for name in sorted(os.listdir(scratch), key=lambda name: name == MANIFEST):
                shutil.move(Path(scratch, name), folder / name)
    return folder / MANIFEST


def _not_exported(op: Op) -> dict[str, str]:
    reasons = {"inputs left alone": _NEEDS_A_CALL}
    if "split" in op.space.choices:
        reasons["split runs"] = _NEEDS_A_CALL
    for feature, need in op.features.items():
        if feature in _LIVE_FEATURES:
            reasons[feature] = _NEEDS_A_CALL
        elif need is not Need.REQUIRED and op.tries(feature) and not op.requires(feature):
            reasons[feature] = "exported only if declared"
    return reasons


def _read_manifest(path: Path) -> Keywords:
    try:
        manifest = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise FileNotFoundError(f"{path}: got no such file, wanted an export's manifest") from None
    except ValueError as error:
        raise ValueError(f"{path}: got no JSON ({error}), wanted an export's manifest") from None
    case_file.check_format(path, manifest if isinstance(manifest, dict) else {}, FORMAT, VERSION)
    for key, kind in (("op", str), ("contract", dict), ("not_tested", dict), ("cases", list)):
        if not isinstance(manifest.get(key), kind):
            raise ValueError(f"{path}: got no {key!r}, wanted an export's manifest")
    names = [entry.get("name") if isinstance(entry, dict) else None for entry in manifest["cases"]]
    for i, name in enumerate(names or [None]):
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name)):
            raise ValueError(
                f"{path}: got a damaged list of cases, in which entry {i} has the name "
                f"{name!r:.80}; wanted an export's manifest"
            )
    return dict(manifest, cases=names)


def _read_npy(path: Path) -> Array:
    try:
        with path.open("rb") as file:
            x = np.lib.format.read_array(file, allow_pickle=False)
    except FileNotFoundError:
        raise FileNotFoundError(f"{path}: got no such file, wanted an array") from None
    except Exception as error:  # NumPy parses the header as Python, and lets any error through
        raise ValueError(
            f"{path}: got a truncated or unreadable file ({error}), wanted .npy"
        ) from None
    return to_numpy(x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("=")))


def _as_result(source: str, x: Array, dtype: str, shapes: Sequence[tuple[int, ...]]) -> Array:
    wanted = numpy_dtype(dtype)
    if x.dtype.kind in "iu" and x.itemsize == wanted.itemsize == 2:  # .npy has no BF16
        x = x.view(wanted)
    if x.dtype.name not in FLOAT_DTYPES:
        raise ValueError(f"{source}: got {x.dtype}, wanted {dtype}")
    if x.shape not in shapes:
        raise ValueError(f"{source}: got the shape {list(x.shape)}, wanted {list(shapes[0])}")
    # A result that was widened only to be stored gets its own dtype back, for the bits' sake.
    narrowed = x.astype(wanted)
    lossless = np.array_equal(narrowed.astype(np.float64), x.astype(np.float64), equal_nan=True)
    return narrowed if lossless and x.itemsize > wanted.itemsize else x.copy()


def _read_results(op: Op, trial: Trial, folder: Path) -> Arrays:
    truth = op.reference(trial).truth
    whole = folder / f"{trial.name}.safetensors"
    singles = {name: folder / f"{trial.name}.{name}.npy" for name in truth}
    present = [path for path in singles.values() if path.exists()]
    if present and whole.exists():
        raise ValueError(f"{whole}: got {present[0].name} too, wanted one of the two")
    if present:
        found = {name: (str(path), _read_npy(path)) for name, path in singles.items()}
    else:
        tensors = case_file.read_tensors(whole)[0]
        for name in truth.keys() - tensors.keys():
            raise ValueError(f"{whole}: got the tensors {sorted(tensors)}, wanted {name!r} too")
        found = {name: (f"{whole}: {name}", tensors[name]) for name in truth}
    results = {}
    for name, (source, x) in found.items():
        shape = truth[name].shape
        # A transposed state is a convention, which the diagnosis names.
        shapes = [shape, (*shape[:2], *shape[:1:-1])] if name == "final_state" else [shape]
        results[name] = _as_result(source, x, op.result_dtype(trial, name), shapes)
    return op.tidy(trial, results)


@in_default_environment
def verify_cases(
    directory: PathLike,
    outputs: PathLike,
    *,
    op: OpLike | None = None,
    save_to: SaveTo = None,
    progress: Progress = True,
) -> Verdict:
    """The verdict on a back end's outputs for the cases that `export_cases` wrote.

    `outputs` holds `<case>.safetensors`, or `<case>.<output>.npy`, for every case. `op` is needed
    only for one that `define` made.
    """
    for name, folder in (("directory", directory), ("outputs", outputs)):
        if not Path(folder).is_dir():
            raise NotADirectoryError(f"{name}: got {folder}, wanted a folder")
    manifest = _read_manifest(Path(directory, MANIFEST))
    try:
        checked = op_for(op_named(manifest["op"], op), manifest["contract"])
    except (TypeError, ValueError) as error:
        raise type(error)(f"{Path(directory, MANIFEST)}: {error}") from None
    saver = Saver(save_to, None)
    outcomes = []
    with reporting(progress, "verifying") as report:
        advance = report or (lambda _: None)
        for name in manifest["cases"]:
            path = Path(directory, "inputs", f"{name}.safetensors")
            outcome = Outcome(trial_in(case_file.load(path), str(path)))
            try:
                outcome.results = _read_results(checked, outcome.trial, Path(outputs))
            except (OSError, ValueError) as error:
                outcome.problem, outcome.error = "unreadable output", str(error)
            outcomes.append(outcome)
            advance(0.4 * len(outcomes) / len(manifest["cases"]))
        examination = Examination(checked, outcomes, None, lambda done: advance(0.4 + 0.6 * done))
        return judge(examination, str(outputs), manifest["not_tested"], saver)
