"""The checker's answer, and its views: text, HTML, JSON and an assertion."""

import html
import json
import math
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from lastbit import _core
from lastbit._base.foreign import Fields
from lastbit._evidence.case_file import Case

FORMAT = "lastbit-verdict"
VERSION = 1
PASS, FAIL, INCONCLUSIVE, NOT_TESTED = "pass", "fail", "inconclusive", "not tested"

_WIDTH = 100
_COLOURS = {PASS: "#1a7f37", FAIL: "#cf222e", INCONCLUSIVE: "#9a6700", NOT_TESTED: "#6e7781"}


@dataclass(frozen=True)
class Part:
    """One of health, conventions, structure, accuracy and parity.

    Attributes:
        status: "pass", "fail", "inconclusive" or "not tested".
        required: Whether the contract needs it to pass.
        detail: What was seen, in words.
    """

    status: str
    required: bool
    detail: str


@dataclass(frozen=True)
class Finding:
    """One fault.

    Attributes:
        part: The part of the verdict that it fails.
        kind, name: Its broad kind, and its own name. Both may be "unexplained".
        evidence: What the experiments showed, and any declaration that would settle it.
        case: A small case that shows it, if one case can.
        path: Where that case was saved, for `replay`.
    """

    part: str
    kind: str
    name: str
    evidence: str
    case: Case | None = field(repr=False)
    path: Path | None


@dataclass(frozen=True)
class Accuracy:
    """The tile of one output that passes its bound furthest or, if none does, one that comes near.

    Attributes:
        dtype, output: The inputs' dtype, and the output's name.
        precision: The class whose bound it is.
        error, bound: Both relative to the size of the true tile.
        case, where: The case's name, and the tile's place in the output.
    """

    dtype: str
    output: str
    precision: str
    error: float
    bound: float
    case: str
    where: str


@dataclass(frozen=True)
class Coverage:
    """How far the cases that were judged reach.

    Attributes:
        largest: The most tokens, heads, rows and so on, each in some case.
        bias: For each input dtype, the smallest relative bias that would have been seen.
    """

    largest: Mapping[str, int] = field(default_factory=dict)
    bias: Mapping[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        sizes = ", ".join(f"{size} {noun}" for noun, size in self.largest.items())
        biases = ", ".join(f"{bias:.1e} with {dtype} inputs" for dtype, bias in self.bias.items())
        seen = f"a bias of {biases} would show" if biases else "no case could show a bias"
        return f"Covered: up to {sizes}; {seen}"


@dataclass(frozen=True, repr=False)
class Verdict:
    """What `check` found. It is true when every part that the contract needs ran and passed.

    Attributes:
        op, kernel, cases: The op's and the kernel's names, and the number of cases.
        parts: Each `Part`, by name.
        findings: The faults, led by the one that accounts for most failures.
        conventions: Those that were read off the kernel, as `conventions=` takes them.
        precision: For each input dtype, the tightest class met.
        accuracy: An `Accuracy` for each input dtype and output.
        recipes: Those that it matches bit for bit.
        not_tested: The features left out, each with its reason.
        notes: Remarks, such as on ill-conditioned cases.
        contract: The keywords that it was held to.
        invariance: Whether its bits are invariant to "batching", "packing" and "splitting".
        coverage: How far the cases reach.
    """

    op: str
    kernel: str
    cases: int
    parts: Mapping[str, Part]
    findings: tuple[Finding, ...]
    conventions: Fields
    precision: Mapping[str, str | None]
    accuracy: tuple[Accuracy, ...]
    recipes: tuple[str, ...]
    not_tested: Mapping[str, str]
    notes: tuple[str, ...]
    contract: Fields
    invariance: Mapping[str, bool] = field(default_factory=dict)
    coverage: Coverage = field(default_factory=Coverage)

    @property
    def ok(self) -> bool:
        return all(part.status == PASS for part in self.parts.values() if part.required)

    @property
    def exit_code(self) -> int:
        """0 if it is ok, 1 if a part failed, and 3 if none failed but one could not be decided."""
        return 0 if self.ok else 1 if any(p.status == FAIL for p in self.parts.values()) else 3

    def __bool__(self) -> bool:
        return self.ok

    def assert_ok(self) -> None:
        """Raises an AssertionError with the summary, unless it is ok."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def to_json(self) -> str:
        """Strict JSON: an error that is not finite is null."""
        findings = [
            {"part": f.part, "kind": f.kind, "name": f.name, "evidence": f.evidence}
            | {"path": f.path and str(f.path)}
            for f in self.findings
        ]
        accuracy = [
            {k: None if v in (math.inf, -math.inf) or v != v else v for k, v in asdict(row).items()}
            for row in self.accuracy
        ]
        header = {"format": FORMAT, "version": VERSION, "lastbit": _core.version, "ok": self.ok}
        parts = {name: asdict(part) for name, part in self.parts.items()}
        body = vars(self) | {"parts": parts, "findings": findings, "accuracy": accuracy}
        body["coverage"] = asdict(self.coverage)
        return json.dumps(header | body, indent=2, allow_nan=False)

    def _headline(self) -> tuple[str, str]:
        status = {0: PASS, 1: FAIL}.get(self.exit_code, INCONCLUSIVE)
        cases = f"{self.cases} case{'' if self.cases == 1 else 's'}"
        return status, f"{self.kernel} as {self.op}, on {cases}"

    def _remarks(self) -> list[str]:
        reasons: dict[str, list[str]] = {}
        for feature, why in self.not_tested.items():
            reasons.setdefault(why, []).append(feature)
        untested = [
            f"Not tested: {', '.join(features)} ({why})" for why, features in reasons.items()
        ]
        covered = [str(self.coverage)] if self.ok and self.coverage.largest else []
        return [*covered, *untested, *self.notes]

    def __repr__(self) -> str:
        status, subject = self._headline()
        lines = [f"{status.upper()}: {subject}", ""]
        for name, part in self.parts.items():
            lines += _wrapped(f"  {name:<12} {part.status:<13} ", _detail(part))
        for number, finding in enumerate(self.findings, 1):
            lines += ["", f"{number}. {_title(finding)}", *_wrapped("   ", finding.evidence)]
            if finding.path:
                lines.append(f"   Saved: {finding.path}")
        if remarks := self._remarks():
            lines += ["", *(line for remark in remarks for line in _wrapped("- ", remark))]
        # A kernel's own messages must not steer the terminal.
        return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)

    def _repr_html_(self) -> str:
        status, subject = self._headline()
        parts = [
            (html.escape(name), _coloured(part.status), html.escape(_detail(part)))
            for name, part in self.parts.items()
        ]
        findings = "".join(
            f"<li><b>{html.escape(_title(f))}</b>"
            f'<div style="white-space:pre-wrap">{html.escape(f.evidence)}</div>'
            + (f"<code>{html.escape(str(f.path))}</code>" if f.path else "")
            + "</li>"
            for f in self.findings
        )
        accuracy = [("dtype", "output", "class", "error", "bound", "case", "where")] + [
            (a.dtype, a.output, a.precision, f"{a.error:.2g}", f"{a.bound:.2g}", a.case, a.where)
            for a in self.accuracy
        ]
        remarks = "".join(f"<li>{html.escape(remark)}</li>" for remark in self._remarks())
        return (
            f"<div><p>{_coloured(status)}: {html.escape(subject)}</p>{_table(parts)}"
            f"<ol>{findings}</ol><ul>{remarks}</ul><details><summary>Accuracy by output</summary>"
            f"{_table(map(html.escape, row) for row in accuracy)}</details></div>"
        )


def _detail(part: Part) -> str:
    optional = not part.required and part.status != NOT_TESTED
    return f"(not in the contract) {part.detail}" if optional else part.detail


def _title(finding: Finding) -> str:
    return finding.kind if finding.kind == finding.name else f"{finding.kind}: {finding.name}"


def _wrapped(lead: str, text: str) -> list[str]:
    indent = " " * len(lead)
    paragraphs = [
        textwrap.wrap(
            paragraph,
            _WIDTH,
            initial_indent=indent if i else lead,
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for i, paragraph in enumerate(text.splitlines())
    ]
    return [line for lines in paragraphs for line in lines] or [lead.rstrip()]


def _coloured(status: str) -> str:
    return f'<b style="color:{_COLOURS[status]}">{status}</b>'


def _table(rows: Iterable[Iterable[str]]) -> str:
    cells = ("".join(f'<td style="text-align:left">{cell}</td>' for cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"
