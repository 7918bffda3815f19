"""Checks a kernel that Python can call."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TypeVar

from lastbit._base.arrays import Device, DTypeLike
from lastbit._base.foreign import Fields, Foreign, Function
from lastbit._base.host import in_default_environment
from lastbit._base.progress import Progress, reporting
from lastbit._evidence import case_file
from lastbit._evidence.case_file import Case, PathLike
from lastbit._ops.tables.hf_config import ConfigLike

from ._contract import EXACT_AS_FUNCTION, KEYWORDS, one_of
from ._diagnosis.opening import opening
from ._grading.examination import Examination
from ._invariance import invariance_of
from ._judge import judge
from ._kernel import DECLARATION, Handling, Host, Kernel
from ._loading import Source, hosted, names_a_kernel
from ._op import Need
from ._ops import OpLike, class_of, op_for, op_named
from ._run import Run, repeat
from ._saving import Saver, SaveTo
from ._trial import Trial
from ._user_cases import Cases, trial_in, user_trials
from ._verdict import Verdict

Declared = TypeVar("Declared", bound=Function)

_DAY = 86400


def declare(op: OpLike, **options: Foreign) -> Callable[[Declared], Declared]:
    """A decorator that keeps `check`'s options with a kernel, where the command line finds them."""
    op_for(op, {name: x for name, x in options.items() if name not in Handling._fields})

    def decorate(fn: Declared) -> Declared:
        setattr(fn, DECLARATION, (class_of(op).name, options))
        return fn

    return decorate


@in_default_environment
def check(
    op: OpLike,
    fn: Source,
    *,
    dtypes: Sequence[DTypeLike] | DTypeLike = None,
    sizes: Sequence[int | tuple[int, int]] | int | None = None,
    heads: int | tuple[int, int] | None = None,
    max_tokens: int | None = None,
    token_multiple: int | None = None,
    device: Device | str | None = None,
    arrays: str | None = None,
    conventions: Fields | None = None,
    supports: Sequence[str] | None = None,
    lacks: Sequence[str] | None = None,
    inplace: bool | None = None,
    precision: str | None = None,
    exact: bool | Source | None = None,
    cases: Cases = (),
    seed: int | None = None,
    save_to: SaveTo = None,
    progress: Progress = True,
    isolate: bool = False,
    timeout: float | None = None,
    quick: bool | None = None,
    budget: float | None = None,
    like: ConfigLike | None = None,
) -> Verdict:
    """Says whether a kernel is right and, if it is not, why. There is no tolerance to choose.

    Args:
        op, fn: The op's name, and the kernel, which is called as HF calls its own:

            "rope"              fn(q, k, cos, sin) -> (q, k)
            "rope_tables"       fn(config, position_ids) -> (cos, sin)
            "gated_delta_rule"  fn(q, k, v, g=, beta=, initial_state=, output_final_state=,
                                   use_qk_l2norm_in_kernel=) -> (out, state)
            "tri_inverse"       fn(l) -> inverse
            "rope_positions"    fn(q, k, position_ids, config) -> (q, k)
            "norm_rope"         fn(q, k, q_weight, k_weight, cos, sin) -> (q, k)
            "causal_conv1d"     fn(x, weight) -> y
            "gdn_gates"         fn(a, b, A_log, dt_bias) -> (g, beta)
            "gated_rms_norm"    fn(x, gate, weight) -> y

            It may be named as `lastbit check` names it, such as "libmine.so:symbol", and then
            runs in a child process.
        dtypes: Those of the inputs. The first is the usual one, and the others are crossed in.
        sizes: Head or matrix sizes. A pair is (K, V), or RoPE's (head size, rotary width).
        heads: The only head count that it takes. A pair is (value or query heads, key heads).
        max_tokens, token_multiple: The lengths that a GDN kernel takes. It is fed longer cases in
            pieces, and shorter ones padded with tokens that change nothing.
        device: A torch device; the CPU by default.
        arrays: "torch" or "numpy"; torch if it is installed.
        conventions: Where it differs from HF on purpose, such as {"pairing": "adjacent"}.
        supports: Optional features that it must have, such as "packing" or "gradients".
        lacks: Features not to try.
        inplace: It may overwrite its inputs.
        precision: The loosest class that passes: "float32", "float16" or "bfloat16".
        exact: True asks for eager's bits, a recipe's name for that recipe's, and another kernel,
            given as `fn` is, for that kernel's.
        cases: More cases: dicts of keywords, `Case`s or files from `lastbit.cases.save`, all in
            the declared conventions, or files from `lastbit.capture`, which are in their model's.
        seed: Picks the suite's random values.
        save_to: The folder for failing cases: a new temporary one by default, and none if False.
        progress: True shows a bar once a run is long, False shows nothing, and a function is called
            with the share done.
        isolate: Call the kernel in a child process, so that a crash, a hang or a CUDA fault is a
            finding and the check goes on.
        timeout: The seconds after which a call counts as a hang; 120 by default. It implies
            `isolate`.
        quick: Leave out the large cases, and those that cross several properties.
        budget: The seconds for which to go on with fresh random cases, if the suite passes.
        like: A model's config, or the path of its config.json, for `sizes`, `heads` and `dtypes`.
    """
    options = {name: x for name, x in locals().items() if name in (*KEYWORDS, *Handling._fields)}
    if budget is not None and not (isinstance(budget, int | float) and 0 <= budget <= _DAY):
        raise ValueError(f"budget: got {budget!r}, wanted 0 to {_DAY} seconds")
    with ExitStack() as stack:
        kernel, original = _kernels(stack, op, fn, options, isolate)
        own, saver = user_trials(kernel.op, cases), Saver(save_to, kernel)
        with reporting(progress, f"checking {kernel.name}", delay=1.0) as report:
            return _checked(kernel, original, own, budget or 0, saver, report or (lambda _: None))


@in_default_environment
def replay(
    case: PathLike | Case,
    fn: Source,
    *,
    device: Device | str | None = None,
    arrays: str | None = None,
    isolate: bool = False,
    save_to: SaveTo = False,
    op: OpLike | None = None,
    **contract: Foreign,
) -> Verdict:
    """Checks a kernel on one case alone. A finding's case brings the contract that it failed under,
    which `check`'s keywords amend. `op` is needed only for one that `define` made."""
    if not isinstance(case, Case | str | os.PathLike):
        raise TypeError(f"case: got {type(case).__name__}, wanted a Case or a path")
    loaded = case if isinstance(case, Case) else case_file.load(case)
    given = {name: x for name, x in contract.items() if x is not None}
    options = loaded.notes.get("contract", {}) | given | {"device": device, "arrays": arrays}
    with ExitStack() as stack:
        kernel, original = _kernels(stack, op_named(loaded.op, op), fn, options, isolate)
        if "trial" in loaded.notes:
            # Whatever the case needs is no longer optional.
            trial = replace(trial_in(loaded, str(case)), features=())
        else:
            (trial,) = user_trials(kernel.op, [loaded])
        saver = Saver(save_to, kernel)
        repeat(kernel, outcome := kernel.call(trial))
        examination = Examination(kernel.op, [outcome], None, lambda _: None)
        return judge(examination, kernel.name, {}, saver, original)


def kernel_in(host: Host, op: OpLike, options: Fields) -> Kernel:
    """The host's kernel under its declaration, as amended by `check`'s keywords."""
    described = host.description
    if described.op not in (None, name := class_of(op).name):
        raise ValueError(f"op: got {name!r}, wanted {described.op!r}, as the kernel declares")
    merged = {**described.declaration, **{name: x for name, x in options.items() if x is not None}}
    handling = Handling(*(merged.pop(name, None) for name in Handling._fields))
    timeout = handling.timeout
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= _DAY):
        raise ValueError(f"timeout: got {timeout!r}, wanted more than 0 and up to {_DAY} seconds")
    checked = op_for(op, merged)
    if not described.sees_every_input:
        optional = {f for f, need in checked.features.items() if need is not Need.REQUIRED}
        optional |= checked.features.keys() & {"model_layout"}
        lacks = optional.difference(checked.contract.supports).union(checked.contract.lacks)
        checked = op_for(op, merged | {"lacks": lacks})
    return Kernel(checked, host, handling)


def _kernels(
    stack: ExitStack, op: OpLike, fn: Source, options: Fields, isolate: bool
) -> tuple[Kernel, Kernel | None]:
    """The kernel, and the original whose bits it must have. Their processes end with `stack`."""
    op = class_of(op)
    isolate = one_of("isolate", isolate, (True, False)) or options.get("timeout") is not None
    host = stack.enter_context(hosted("fn", fn, isolate=isolate))
    exact = options.get("exact")
    if not names_a_kernel(exact):
        return kernel_in(host, op, options), None
    kernel = kernel_in(host, op, {**options, "exact": EXACT_AS_FUNCTION})
    theirs = stack.enter_context(hosted("exact", exact, isolate=isolate))
    # It gets the same cases, on its own kind of arrays if it declares one.
    own = {n: x for n, x in theirs.description.declaration.items() if n in Handling._fields}
    handling = Handling(**own) if own.keys() & {"arrays", "device"} else kernel.handling
    return kernel, Kernel(kernel.op, theirs, handling)


def _checked(
    kernel: Kernel,
    original: Kernel | None,
    own: Sequence[Trial],
    budget: float,
    saver: Saver,
    advance: Callable[[float], None],
) -> Verdict:
    untested = kernel.op.left_out()
    start = opening(kernel.op, kernel.call)
    if start.faults and own:
        untested["your cases"], own = "they are not in the conventions found", ()
    run = Run(kernel, start.op)
    outcomes = run.suite(own, lambda done: advance(0.5 * done))
    examination = Examination(start.op, outcomes, kernel.call, lambda x: advance(0.5 + 0.4 * x))
    if budget and not (start.faults or examination.open):
        examination.explore(run.fresh(budget))
    untested, invariance = run.untested | untested, partial(invariance_of, kernel, outcomes)
    verdict = judge(examination, kernel.name, untested, saver, original, start, invariance)
    advance(1.0)
    return verdict
