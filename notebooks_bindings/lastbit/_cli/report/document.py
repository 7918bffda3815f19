"""A finished report, as one self-contained page and as JSON."""

import json
import math
import platform
from dataclasses import dataclass, field, replace
from html import escape
from pathlib import Path

from lastbit._base import machine
from lastbit._base.files import replacing
from lastbit.studies import Study
from lastbit.studies._shared import steps

FORMAT = "lastbit-report"
VERSION = 1
FILES = ("report.html", "report.json")

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: white;
       max-width: 66rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 3rem; border-bottom: 1px solid #ccc }
a { color: #0072b2 }
li { margin: .3rem 0 }
figure { margin: 1.5rem 0; text-align: center }
figure > div { overflow-x: auto }
figure img { min-width: 44rem }
#answer .finding { background: #f4f4f4; border-left: 4px solid #0072b2; padding: .4rem 1rem }
figcaption, .method, summary { color: #555; font-size: .9rem }
summary { cursor: pointer; margin: .4rem 0 }
table { border-collapse: collapse; font-size: .85rem; font-variant-numeric: tabular-nums;
        overflow-wrap: normal }
td { white-space: nowrap }
th, td { padding: .15rem .6rem; border-bottom: 1px solid #e6e6e6 }
@media (max-width: 46rem) { figcaption::after { content: " (scroll sideways)" } }
pre { white-space: pre-wrap; background: #f4f4f4; padding: .6rem }
"""


def _versions() -> dict[str, str]:
    packages = machine.versions("numpy", "ml_dtypes", "matplotlib", "torch", "transformers")
    return packages | {"platform": f"{platform.system()} {platform.machine()}"}


@dataclass(frozen=True)
class Report:
    command: str
    seed: int
    sections: dict[str, Study]
    left_out: list[str]
    versions: dict[str, str] = field(default_factory=_versions)


def _link(key: str, study: Study) -> str:
    return f'<a href="#{key}">{escape(study.title)}</a>'


def as_html(report: Report) -> str:
    """The answer, the sections on the user's own things, and then the survey."""
    said = report.sections["answer"].finding if "answer" in report.sections else ""

    def page(key: str, study: Study) -> str:
        """The section that follows the answer does not repeat it."""
        if key == "your_gdn":
            lines = (line for line in study.finding.split("\n") if line not in said)
            study = replace(study, finding="\n".join(lines))
        return study._repr_html_()

    pages = {
        key: f'<section id="{key}">\n{page(key, study)}\n</section>\n'
        for key, study in steps(list(report.sections.items()), True, "plots")
    }
    yours = {key: x for key, x in report.sections.items() if key.startswith(("answer", "your_"))}
    survey = {key: x for key, x in report.sections.items() if key not in yours}
    links = [_link(*section) for section in yours.items()]
    links += ['<a href="#survey">The general survey</a>'] * bool(survey)
    links.append('<a href="#gaps">Left out</a>')
    findings = "\n".join(
        f"<li>{_link(key, study)}. {escape(study.finding)}</li>" for key, study in survey.items()
    )
    opening = f'<nav id="survey"><h2>The general survey</h2><ol>{findings}</ol></nav>'
    left_out = "".join(f"<li>{escape(part)}</li>" for part in report.left_out)
    used = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>lastbit report</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>lastbit report</h1>
<p class="method">Errors are against the oracle, and inf stands for an overflow or a NaN.</p>
<nav class="method">{" &middot; ".join(links)}</nav>
{"".join(pages[key] for key in yours)}{opening if survey else ""}
{"".join(pages[key] for key in survey)}<h2 id="gaps">Left out</h2>
<ul id="left-out">{left_out}</ul>{"" if left_out else "<p>Nothing.</p>"}
<footer>
<h2>To run it again</h2>
<pre>{escape(report.command)}</pre>
<p class="method">{escape(used)}. Every number is in report.json, beside this page.</p>
</footer>
</body>
</html>
"""


def _strict(x: object) -> object:
    """JSON has no infinity and no NaN, so they become the strings that most parsers read."""
    if isinstance(x, dict):
        return {key: _strict(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return list(map(_strict, x))
    return json.dumps(x) if isinstance(x, float) and not math.isfinite(x) else x


def as_json(report: Report) -> str:
    sections = {
        key: {name: x for name, x in vars(study).items() if not name.startswith("_")}
        for key, study in report.sections.items()
    }
    data = {"format": FORMAT, "version": VERSION} | vars(report) | {"sections": sections}
    return json.dumps(_strict(data), indent=1, allow_nan=False) + "\n"


def write(report: Report, directory: Path) -> None:
    """Neither file is replaced until both are whole on the disk."""
    page, data = as_html(report), as_json(report)
    with replacing(directory / FILES[0]) as first, replacing(directory / FILES[1]) as second:
        first.write_text(page, encoding="utf-8", errors="backslashreplace")
        second.write_text(data, encoding="utf-8")
