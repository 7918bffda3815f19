import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lastbit import _cli, cases, studies
from lastbit._cli.report import document, sections
from lastbit._evidence import headline
from lastbit.studies import _headline
from lastbit.studies._rule_cases import places
from lastbit.studies._shared import select

MARKUP = '<img src=x onerror="document.title=1"> & $\\nosuch$ 層'
STANDARD = [
    *("headline", "rope_rounding", "rope_angles", "layer_ops", "gdn_length", "gdn_gaps", "gdn_fla"),
    *("gdn_channel_gates", "gdn_map", "gdn_stages", "gdn_gradients", "what_if", "inverse"),
]
KERNELS = """
import lastbit as lb

def rope(q, k, cos, sin):
    return lb.rope(q, k, cos, sin, rounding="addcmul")

def rule(q, k, v, g, beta, **options):
    return lb.simulate.gated_delta_rule(q, k, v, g, beta, operands="tf32", **options)

def gates(a, b, A_log, dt_bias):
    return lb.gdn_gates(a, b, A_log, dt_bias, beta_factor=2)

def five_heads(a, b, A_log, dt_bias):
    return lb.gdn_gates(a, b, A_log.reshape(5), dt_bias)

def inverse(matrices):
    return lb.tri_inverse(matrices)

@lb.checker.declare("tri_inverse", arrays="numpy")
def broken(l):
    raise RuntimeError("no such device")

@lb.checker.declare("tri_inverse", arrays="numpy")
def flattened(l):
    return l.ravel()
"""
WITHOUT_TORCH = (
    "import sys; sys.modules.update(torch=None, transformers=None); "
    "from lastbit._cli import main; sys.exit(main())"
)
ROW = headline.Row("RoPE", "T1", "CPU", 1000, 0, "recorded", 2e-3, 10.0, 40.0)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One whole report, with every option, by a user who has no torch."""
    folder = tmp_path_factory.mktemp("report")
    (folder / "kernels.py").write_text(KERNELS)
    config = {"head_dim": 128, "rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 4}}
    (folder / "my config.json").write_text(json.dumps(config))
    rule = cases.gated_delta_rule(tokens=300, key_heads=1, similarity=0.7, decay=0.003)
    for name, op, case, label in [
        ("layer.10", "gated_delta_rule", rule, MARKUP),
        ("layer.9", "gated_delta_rule", cases.gated_delta_rule(tokens=1, with_state=True), ""),
        ("layer.11", "rope", cases.rope(unsqueeze_dim=2, key_heads=2), MARKUP),
        ("l", "tri_inverse", cases.tri_inverse(size=32), "matrices"),
        ("conv", "causal_conv1d", cases.causal_conv1d(), "$x^$"),
        ("<b>tables", "rope_tables", {"config": config, "position_ids": np.arange(3)}, ""),
    ]:
        cases.save(folder / "cases" / f"{name}.safetensors", op, case, label=label)
    (folder / "cases" / "._layer.9.safetensors").write_bytes(b"\0\5\26\7")
    (folder / "cases" / "cut.safetensors").write_bytes(b"\x80" + bytes(7))
    words = shlex.split(
        "report --out out --config 'my config.json' --cases cases --seed 7 "
        "--kernel kernels.py:rope --kernel kernels:rule --kernel tri_inverse=kernels:inverse "
        "--kernel kernels:gates --plan 'operands=bfloat16, chunk_size=32'"
    )
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, *words], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return folder / "out", done, words


@pytest.fixture(scope="module")
def data(run):
    return json.loads((run[0] / "report.json").read_text(), parse_constant=pytest.fail)


@pytest.fixture
def quick(monkeypatch, tmp_path):
    """The command with one short study, in a scratch folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(headline, "measure", lambda: [ROW])
    only = {"rope_angles": lambda _: studies.rope_angles()}
    monkeypatch.setattr(sections, "survey", lambda _: only)
    return lambda line: _cli.main(["report", *shlex.split(line)])


def test_the_command_prints_the_headline_its_progress_and_the_findings(run, data):
    out, done, _ = run
    assert sorted(path.name for path in out.iterdir()) == ["report.html", "report.json"]
    assert done.stdout.startswith("Every token of 2 GDN cases was run.")
    assert "\nop " in done.stdout
    assert "[18/18] inverse" in done.stderr
    assert "Warning" not in done.stderr
    assert data["sections"]["inverse"]["finding"] in " ".join(done.stdout.split())


def test_the_data_says_how_it_was_made(run, data, monkeypatch):
    assert (data["format"], data["version"], data["seed"]) == ("lastbit-report", 1, 7)
    assert data["versions"]["numpy"] == np.__version__
    yours = ["answer", "your_gdn", "your_rope", "your_causal_conv1d", "your_gdn_gates"]
    assert list(data["sections"]) == [*yours, "your_inverse", "your_plans", *STANDARD]
    _, *sections = data["sections"].values()
    assert all(x["settings"] and x["name"] in studies.__all__ for x in sections)
    assert data["sections"]["gdn_gaps"]["settings"]["decay"] == 0.02
    assert all(data["sections"][key]["settings"]["seed"] == 7 for key in STANDARD[1:])
    assert data["sections"]["rope_angles"]["settings"]["config"]["factor"] == 4

    seen = []
    monkeypatch.setattr("lastbit._cli.report.command.run", lambda x: seen.append(vars(x)) or 0)
    _cli.main(run[2])
    _cli.main(shlex.split(data["command"])[1:])
    assert seen[0] == seen[1]


def test_a_study_on_its_own_gives_the_numbers_of_the_report(data):
    assert studies.gdn_stages(seed=7).tables == data["sections"]["gdn_stages"]["tables"]
    assert studies.gdn_stages(seed=8).tables != data["sections"]["gdn_stages"]["tables"]


def test_it_says_what_it_left_out(data):
    left_out = " ".join(data["left_out"])
    assert "Eager's times" in left_out
    assert all(x in left_out for x in ("<b>tables.safetensors", "._layer.9", "cut.safetensors"))
    assert data["sections"]["answer"]["finding"].endswith("are listed as left out: 3.")
    assert "Your kernel for causal_conv1d, gated_rms_norm, norm_rope, rope_positions:" in left_out


def test_kernels_and_cases_are_placed(data):
    def rows(section, table, **wanted):
        return select(data["sections"][section]["tables"][table], **wanted)

    assert data["sections"]["rope_rounding"]["finding"].endswith("very bits of addcmul.")
    assert 0.1 < rows("your_rope", "errors", recipe="your kernel")[0]["differing_share"] < 0.4
    for section, count in (("gdn_length", 5), ("gdn_map", 36)):
        errors = [row["state_error"] for row in rows(section, "errors", plan="your kernel")]
        assert len(errors) == count
        assert 1e-5 < min(errors) <= max(errors) < 1e-2
    assert "your kernel stay inside" in data["sections"]["inverse"]["finding"]

    [gates] = rows("answer", "answers", subject="Your gdn_gates kernel")
    assert (gates["safe"], gates["part"]) == (False, "beta")

    names = [row["case"] for row in rows("your_gdn", "by head", plan="HF eager", head=0)]
    assert names == ["layer.9.safetensors", MARKUP]
    heads = rows("your_gdn", "heads")
    assert len(heads) == 2
    for head in heads:
        assert (head["similarity"], head["decay"]) == pytest.approx((0.7, 0.003), rel=0.15)
    [squaring] = rows("your_inverse", "peaks", method="repeated squaring")
    assert (squaring["case"], squaring["error"] > 0.01) == (MARKUP, True)


def test_the_page_in_a_browser(run, data):
    path = run[0] / "report.html"
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium")  # or else Playwright's own
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable).new_page(offline=True)
        page.set_default_timeout(300_000)  # the plots take a busy machine long to lay out
        fetched, complaints = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", complaints.append)
        page.goto(path.as_uri())
        assert (fetched, complaints, page.title()) == ([path.as_uri()], [], "lastbit report")

        findings = page.locator("section > h2 + .finding").all_text_contents()
        for text, section in zip(findings, data["sections"].values(), strict=True):
            assert all(line in text + findings[0] for line in section["finding"].split("\n"))
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == page.locator("figure").count() > len(findings)
        assert min(widths) > 500
        assert page.locator("td").get_by_text(MARKUP, exact=True).count() > 0
        assert page.locator("#left-out li").all_text_contents() == data["left_out"]

        page.get_by_role("link", name="GDN: error against length").click()
        assert abs(page.locator("#gdn_length").bounding_box()["y"]) < 2
        table = page.locator("#gdn_length table").first
        assert not table.is_visible()
        page.locator("#gdn_length summary").first.click()
        assert table.is_visible()

        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_head_is_placed_at_the_mean_cosine_of_its_keys():
    keys = np.array([[3, 0], [0, 5], [1, 1]], np.float32).reshape(1, 3, 1, 2)
    [place] = places({"k": keys, "g": np.array([[[-1], [-2], [-6]]], np.float32)})
    assert place == pytest.approx({"head": 0, "similarity": 2**0.5 / 3, "decay": 3})


def test_cases_that_are_not_finite_are_drawn_too(tmp_path):
    case = cases.gated_delta_rule(tokens=8, key_size=16)
    case["k"][0, 3, 0] = np.nan
    paths = [cases.save(tmp_path / "nan", "gated_delta_rule", case)]
    matrices = studies.inverse_cases(paths)
    assert "peaks at inf (forward substitution)" in matrices.finding
    assert "<img" in matrices._repr_html_()
    assert [place["head"] for place in places(case)] == [1]
    report = document.Report("", 0, {"matrices": matrices}, [])
    [row, *_] = json.loads(document.as_json(report))["sections"]["matrices"]["tables"]["peaks"]
    assert (row["error"], row["condition"]) == ("Infinity", "NaN")


def test_the_headline_finding_follows_its_rows():
    def finding(**changes):
        return _headline.of_rows([ROW, replace(ROW, op="inverse", **changes)]).finding

    assert finding(microseconds=20.0) == (
        "On this CPU, all 2,000 results have HF eager's Hopper bits, at 2 to 4 times eager's speed."
    )
    assert finding(eager_spread=0.5).endswith("Hopper bits.")
    assert finding(busy=True).endswith("Hopper bits.")
    assert "differ from HF eager's for inverse" in finding(differing=None)
    assert "differ from HF eager's for inverse" in finding(differing=3)


def test_the_survey_covers_the_layer_kda_and_fla(data):
    def errors(section, column, **wanted):
        return [
            row[column] for row in select(data["sections"][section]["tables"]["errors"], **wanted)
        ]

    ops = {"causal_conv1d", "gdn_gates", "gated_rms_norm", "norm_rope", "rope_positions"}
    assert set(errors("layer_ops", "op")) == ops
    assert all(errors("layer_ops", "safe", recipe="wide"))
    assert not any(errors("layer_ops", "safe", recipe="narrow", op="rope_positions"))
    assert max(errors("gdn_channel_gates", "state_error", plan="HF eager")) < 1e-4
    assert min(errors("gdn_fla", "state_error", plan="FLA, chunked")) > 1e-3
    assert max(errors("gdn_fla", "state_error", plan="FLA, recurrent")) < 1e-4


def test_a_report_on_cases_keeps_the_tables_of_the_first_release(data):
    rule, rope, inverse = (data["sections"][f"your_{x}"] for x in ("gdn", "rope", "inverse"))
    for table in ("peaks", "errors"):
        row = rule["tables"][table][0]
        assert {"number", "case", "plan", "output_error", "state_error"} <= row.keys()
        assert {"case", "method", "matrix", "error"} <= inverse["tables"][table][0].keys()
    assert [row["recipe"] for row in rope["tables"]["errors"]][::2] == [
        "HF eager",
        "once",
        "your kernel",
    ]
    assert rule["settings"]["tokens"] == inverse["settings"]["tokens"] == 300


def test_a_plan_that_is_safe_on_easy_cases_comes_with_a_warning(quick, capsys, monkeypatch):
    monkeypatch.setattr("lastbit._cli.report.command._LOG_SECONDS", 0)
    for name in "ab":
        cases.save(
            f"cases/{name}.safetensors", "gated_delta_rule", cases.gated_delta_rule(tokens=9)
        )
    cases.save("cases/part.safetensors", "rope", {"q": np.ones(2, np.float32)})
    assert quick("--out out --cases cases --plan inverse_method=squaring --no-survey") == 0
    data = json.loads(Path("out/report.json").read_text())
    first, _ = data["sections"]["answer"]["finding"].split("\n")
    assert first.startswith("Safe: the plan inverse_method=squaring. Its worst error is")
    assert "On generated inputs, though, the plan inverse_method=squaring fails alone" in first
    assert "part.safetensors': case['cos']: got NoneType" in data["left_out"][-1]
    assert "[1/3] your_gdn: 50%\n" in capsys.readouterr().err


def test_the_answer_names_the_layer_head_and_tokens_of_a_late_failure(quick):
    for layer in range(3):
        case = cases.gated_delta_rule(tokens=400, heads=3, key_size=32, decay=0.001, seed=layer)
        if layer == 1:
            case["k"][:, 320:384, 2] = case["k"][:, 320:321, 2]
            case["beta"][:, 320:384, 2] = 1
        cases.save(f"cases/{layer}.safetensors", "gated_delta_rule", case, label=f"layer {layer}")
    plans = "--plan inverse_method=squaring --plan chunk_size=32 --plan operands=tf32"
    assert quick(f"--out out --cases cases {plans} --no-survey") == 0
    found = json.loads(Path("out/report.json").read_text())["sections"]
    assert list(found) == ["answer", "your_gdn", "your_inverse", "your_plans"]
    [row] = select(found["answer"]["tables"]["answers"], subject="inverse_method=squaring")
    assert (row["safe"], row["case"], row["head"], row["over_limit_from"]) == (
        False,
        "layer 1",
        2,
        320,
    )
    assert "Safe only alone: the plan chunk_size=32 fails within" in found["answer"]["finding"]
    unsafe = [row for row in found["your_gdn"]["tables"]["by head"] if row["error"] > row["limit"]]
    assert {(row["case"], row["head"]) for row in unsafe} == {("layer 1", 2)}
    assert "a sample" not in found["your_inverse"]["finding"]


def test_generated_inputs_do_not_clear_a_plan_that_fails_on_your_cases(quick):
    case = cases.gated_delta_rule(tokens=70, key_size=32, magnitude=1e5)  # past FP16's range
    cases.save("case", "gated_delta_rule", case)
    assert quick("--out out --cases case --plan operands=float16 --no-survey") == 0
    found = json.loads(Path("out/report.json").read_text())["sections"]
    assert found["answer"]["finding"].startswith("Not safe: the plan operands=float16.")
    assert found["your_plans"]["finding"].startswith("Safe here, but not on your cases")


def test_a_kernel_for_one_model_meets_only_that_models_cases(quick, capsys):
    Path("kernels.py").write_text(KERNELS)
    cases.save("case", "gdn_gates", cases.gdn_gates(tokens=3, heads=5))
    assert quick("--out out --cases case --kernel kernels.py:five_heads --no-survey") == 0
    assert capsys.readouterr().out.startswith("Safe: your gdn_gates kernel.")


def test_a_case_with_channel_gates_has_no_section_on_the_inverse(quick):
    cases.save("case", "gated_delta_rule", cases.gated_delta_rule(tokens=3, channel_gates=True))
    assert quick("--out out --cases case --no-survey") == 0
    assert list(json.loads(Path("out/report.json").read_text())["sections"]) == [
        "answer",
        "your_gdn",
    ]


def test_without_a_folder_it_prints_the_headline_alone(quick, capsys):
    assert quick("") == 0
    assert capsys.readouterr().out == headline.format_table([ROW]) + "\n"
    assert os.listdir() == []


@pytest.mark.parametrize("stage", ["a study", "the plots", "the second file"])
def test_an_interrupted_run_leaves_the_earlier_report_whole(quick, monkeypatch, stage):
    def interrupt(*_):
        raise KeyboardInterrupt

    def write_half(path, text, write=Path.write_text, **options):
        write(path, text[: len(text) // 2], **options)
        if "json" in path.name:
            interrupt()

    assert quick("--out out") == 0
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    target = {
        "a study": (studies, "rope_angles", interrupt),
        "the plots": (document, "as_html", interrupt),
        "the second file": (Path, "write_text", write_half),
    }
    monkeypatch.setattr(*target[stage])
    assert quick("--out out --seed 1") == _cli.INTERRUPTED
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--seed 0", "--out: got none, wanted a folder beside --seed"),
        ("--out kernels.py", "--out: got kernels.py, wanted a writable folder"),
        ("--out out --no-survey", "--no-survey: got it alone"),
        ("--out out --seed -1", "seed: got -1"),
        ("--out out --config none.json", "none.json"),
        ("--out out --layer-type full_attention", "--config: got none"),
        ("--out out --plan bfloat16", "--plan: got 'bfloat16', wanted KEY=VALUE"),
        ("--out out --plan state=tf32,state=float16", "with each key once"),
        ("--out out --plan state=fp8", "state: got"),
        ("--out out --plan chunk_size=big", "chunk_size: got 'big'"),
        ("--out out --plan chunk_size=512", "chunk_size: got 512, wanted at most 256"),
        ("--out out --cases kernels.py", "kernels.py: got a truncated or unreadable file"),
        ("--out out --cases .", "wanted a folder with .safetensors case files"),
        ("--out out --cases part", "part: case['cos']: got NoneType"),
        ("--out out --cases cut", "cut: case['g']: got shape [2], wanted 3 axes"),
        ("--out out --cases junk", "--cases: got no usable case"),
        ("--out out --cases fine --plan profile=fla-0.6-hopper", "fine: plan: got FLA's profile"),
        ("--out out --gradients", "--gradients: got it alone"),
        ("--out out --device cpu", "--kernel: got none"),
        ("--out out --kernel kernels.py:none", "wanted one that loads"),
        ("--out out --kernel kernels.py:inverse", "wanted OP=kernels.py:inverse"),
        ("--out out --kernel kernels.py:broken", "RuntimeError: no such device"),
        ("--out out --kernel kernels.py:flattened", "got shape [4096] for inverse"),
    ],
)
def test_bad_options_are_refused_before_any_work(quick, capsys, line, message):
    Path("kernels.py").write_text(KERNELS)
    cases.save("part", "rope", {"q": np.ones(2, np.float32)})
    cases.save("cut", "gated_delta_rule", cases.gated_delta_rule() | {"g": np.ones(2, np.float32)})
    cases.save("fine", "gated_delta_rule", cases.gated_delta_rule(tokens=2, key_size=16))
    cases.save("junk/a.safetensors", "rope", {})
    assert quick(line) == _cli.USAGE_ERROR
    printed = capsys.readouterr()
    assert message in printed.err
    assert printed.out == ""
    assert not Path("out").exists()
