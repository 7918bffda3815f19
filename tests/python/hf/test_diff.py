"""`lb.diff_captures` and `lastbit diff`."""

import numpy as np
import pytest
import safetensors.numpy
import torch

import lastbit as lb
from lastbit._cli import main
from small_models import build, decoded, logits

PER_TOKEN = ("q", "k", "v", "g", "beta")


def write_run(folder, case, cuts=(), layer="layers.2", **plan):
    """As a port would: the recurrent rule, in calls that end at `cuts`."""
    (folder / "results").mkdir(parents=True, exist_ok=True)
    state = case["initial_state"]
    for call, (start, end) in enumerate(zip((0, *cuts), (*cuts, None), strict=True)):
        part = case | {name: case[name][:, start:end] for name in PER_TOKEN}
        part["initial_state"] = state
        out, state = lb.simulate.gated_delta_rule(
            **part, output_final_state=True, rule="recurrent", profile="invariant-1", **plan
        )
        name = f"{layer}.gated_delta_rule.{call}.safetensors"
        lb.cases.save(folder / name, "gated_delta_rule", part, label=layer)
        safetensors.numpy.save_file({"out": out}, folder / "results" / name)
    return folder


def make(**keywords):
    sizes = {"batch": 2, "tokens": 14, "heads": 4, "key_heads": 2, "key_size": 8}
    return lb.cases.gated_delta_rule(**sizes | keywords, dtype="float32")


def test_runs_that_are_cut_differently_line_up(tmp_path, capsys):
    whole = write_run(tmp_path / "a", make())
    pieces = write_run(tmp_path / "b", make(), cuts=range(2, 14))
    assert lb.diff_captures(whole, pieces) is None
    assert main(["diff", str(whole), str(pieces)]) == 0
    assert "No bit differs" in capsys.readouterr().out


def test_a_changed_input_is_found_in_the_first_layer_that_has_one(tmp_path):
    case, late, early = make(), make(), make()
    late["k"][1, 9, 1, 3] *= 2
    early["v"][0, 0] = 0
    for layer, other in (("layers.1", case), ("layers.2", late), ("layers.10", early)):
        first = write_run(tmp_path / "a", case, layer=layer)
        second = write_run(tmp_path / "b", other, cuts=[5], layer=layer)
    found = lb.diff_captures(first, second)
    assert (found.layer, found.array, found.inputs_differ) == ("layers.2", "k", True)
    assert (found.row, found.token, found.head) == (1, 9, 2)  # key head 1 serves heads 2 and 3
    assert max(found.errors) < 1e-6


def test_an_op_that_gives_another_result_is_blamed_and_graded(tmp_path, capsys):
    narrow = write_run(tmp_path / "a", make(with_state=True), state="bfloat16")
    exact = write_run(tmp_path / "b", make(with_state=True), cuts=[3])
    found = lb.diff_captures(narrow, exact)
    assert (found.array, found.inputs_differ, found.nearer) == ("out", False, 1)
    assert found.errors[1] < 1e-6 < 1e-4 < found.errors[0]
    assert main(["diff", str(narrow), str(exact)]) == 1
    assert "The second is nearer the oracle" in capsys.readouterr().out


def test_an_initial_state_is_an_input_of_the_first_token(tmp_path):
    runs = [write_run(tmp_path / str(x), make(with_state=x)) for x in (False, True)]
    found = lb.diff_captures(*runs)
    assert (found.array, found.token, found.inputs_differ) == ("initial_state", 0, True)


def test_rows_of_unequal_batches_are_named(tmp_path):
    case = make()
    alone = case | {name: case[name][1:, :9] for name in PER_TOKEN}
    runs = write_run(tmp_path / "a", case), write_run(tmp_path / "b", alone)
    assert lb.diff_captures(*runs, rows=(1, 0)) is None
    assert main(["diff", *map(str, runs), "--rows", "0", "0"]) == 1
    for rows in (None, (0, 1)):
        with pytest.raises(ValueError, match="wanted a row of each batch, of 2 and of 1"):
            lb.diff_captures(*runs, rows=rows)


def test_captures_that_cannot_be_lined_up_are_refused(tmp_path):
    first = write_run(tmp_path / "a", make(), cuts=[2, 4])
    with pytest.raises(ValueError, match="second: got no capture"):
        lb.diff_captures(first, tmp_path)
    with pytest.raises(ValueError, match="wanted some of the first's"):
        lb.diff_captures(first, write_run(tmp_path / "b", make(), layer="other"))
    with pytest.raises(ValueError, match="wanted one shape"):
        lb.diff_captures(first, write_run(tmp_path / "c", make(key_size=4)))
    (first / "layers.2.gated_delta_rule.1.safetensors").unlink()
    with pytest.raises(ValueError, match="first: got no call 1"):
        lb.diff_captures(first, first)


def test_a_models_own_results_are_captured(tmp_path):
    pytest.importorskip("transformers", minversion="5.17")
    model = build("qwen3_next", dtype=torch.float32, mlp_only_layers=[0, 1])
    with lb.capture(model, tmp_path / "eager", calls=3, results=True):
        decoded(model)
    with (
        lb.patch(model, plan={"state": "bfloat16"}),
        lb.capture(model, tmp_path / "narrow", calls=3, results=True),
    ):
        decoded(model)
    found = lb.diff_captures(tmp_path / "eager", tmp_path / "narrow")
    assert (found.layer, found.op) == ("model.layers.0.linear_attn", "gated_delta_rule")
    assert (found.inputs_differ, found.nearer) == (False, 0)


def test_rope_is_lined_up_by_tokens_and_graded(tmp_path):
    model = build("llama", dtype=torch.float32)
    for name in "ab":
        with lb.capture(model, tmp_path / name, results=True) as paths:
            logits(model)
    assert lb.diff_captures(tmp_path / "a", tmp_path / "b") is None
    file = tmp_path / "b" / "results" / paths[1].name
    results = {name: np.array(x) for name, x in safetensors.numpy.load_file(file).items()}
    results["k"][1, 0, 7] += 1
    safetensors.numpy.save_file(results, file)
    found = lb.diff_captures(tmp_path / "a", tmp_path / "b")
    assert (found.layer, found.op, found.array) == ("model.layers.1.self_attn", "rope", "k")
    assert (found.row, found.token, found.head, found.nearer) == (1, 7, 0, 0)
    assert found.errors[0] < 1e-6
    # Results of an earlier capture do not outlive its inputs.
    with lb.capture(model, tmp_path / "b"):
        logits(model)
    assert lb.diff_captures(tmp_path / "a", tmp_path / "b") is None
