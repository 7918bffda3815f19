"""`lb.diff_captures` and `lastbit diff`."""

import numpy as np
import pytest
import safetensors.numpy
import torch

import lastbit as lb
from lastbit._cli import main
from lastbit._ops.registry import SPECS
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


ROPES = ["rope", "rope_positions"]
LAYER_OPS = ["causal_conv1d", "gdn_gates", "gated_delta_rule", "gated_rms_norm"]


def hybrid(family="qwen3_5_text"):
    pytest.importorskip("transformers", minversion="5.17")
    return build(family, dtype=torch.float32)


@pytest.mark.parametrize("family", ["qwen3_5_text", "olmo_hybrid", "kimi_linear"])
def test_the_layers_ops_are_captured_on_request(tmp_path, family):
    model = hybrid(family)
    expected, classes = decoded(model, 2), [type(x) for x in model.modules()]
    with lb.capture(model, tmp_path, calls=3, results=True, layer_ops=True) as paths:
        lb.assert_bit_equal(decoded(model, 2), expected)
    assert [type(x) for x in model.modules()] == classes
    cases = [lb.cases.load(path) for path in paths]
    in_attention = {"qwen3_5_text": [*ROPES, "norm_rope"], "olmo_hybrid": ROPES}.get(family, [])
    assert [case.op for case in cases] == (LAYER_OPS + in_attention) * 3
    for path, case in zip(paths, cases, strict=True):
        true = SPECS[case.op].oracle(**case.inputs | case.notes["recipe"])
        results = safetensors.numpy.load_file(tmp_path / "results" / path.name)
        first = next(results[name] for name in ("out", "g", "q") if name in results)
        assert lb.compare(first, true[0] if isinstance(true, tuple) else true).rel_l2_error < 1e-4


def test_a_generation_lines_up_with_one_pass_in_every_op(tmp_path):
    """With projections whose sums have one term, and so no order."""
    model = hybrid()
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data *= module.weight == module.weight.amax(1, keepdim=True)
    layer = model.model.layers[0].linear_attn
    with lb.patch(model, rule="recurrent"):
        expected = decoded(model, 2, 4)
        with lb.capture(layer, tmp_path / "a", calls=9, results=True, layer_ops=True) as paths:
            lb.assert_bit_equal(decoded(model, 2, 4), expected)
        with lb.capture(layer, tmp_path / "b", results=True, layer_ops=True):
            logits(model, 6)
    assert len(paths) == 20
    assert lb.diff_captures(tmp_path / "a", tmp_path / "b") is None


@pytest.mark.parametrize(
    ("op", "array", "index", "head"),
    [
        ("causal_conv1d", "out", (1, 70, 4), 70),
        ("gdn_gates", "beta", (1, 4, 3), 3),
        ("gated_rms_norm", "out", (1, 4, 2, 9), 2),
        ("norm_rope", "k", (1, 1, 4, 9), 1),
        ("rope_positions", "q", (1, 3, 4, 9), 3),
    ],
)
def test_each_op_is_blamed_and_graded(tmp_path, capsys, op, array, index, head):
    model = hybrid()
    for name in "ab":
        with lb.capture(model, tmp_path / name, results=True, layer_ops=True):
            logits(model)
    # The last op of all is wrong from its first token on, and must not be the one named.
    for name, changed, place in ((op, array, index), ("rope", "q", 0)):
        (file,) = (tmp_path / "a" / "results").glob(f"*.{name}.0.*")
        results = {k: np.array(x) for k, x in safetensors.numpy.load_file(file).items()}
        results[changed][place] += 1
        safetensors.numpy.save_file(results, file)
    found = lb.diff_captures(tmp_path / "a", tmp_path / "b")
    assert (found.op, found.array, found.inputs_differ) == (op, array, False)
    assert (found.row, found.token, found.head, found.nearer) == (1, 4, head, 1)
    assert found.errors[1] < 1e-6
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 1
    assert f"at {op}: row 1, token 4" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["glm", "gemma3_text"])
def test_a_wrong_position_is_found_in_a_models_own_recipe(tmp_path, family):
    if family == "gemma3_text":  # before 5, its tables' module is not told the type of layer
        pytest.importorskip("transformers", minversion="5")
    model, positions = build(family, dtype=torch.float32), torch.arange(9)[None]
    for name in "ab":
        with lb.capture(model, tmp_path / name, results=True, layer_ops=True):
            model(torch.arange(3, 12)[None], position_ids=positions)
        positions[0, 5:] += 1
    for file in tmp_path.glob("*/*.norm_rope.*"):  # whose tables would be named first
        file.unlink()
    found = lb.diff_captures(tmp_path / "a", tmp_path / "b")
    assert (found.op, found.array, found.token) == ("rope_positions", "position_ids", 5)
    assert max(found.errors) < 1e-6


def test_a_stale_weight_is_an_input_that_differs(tmp_path):
    model = hybrid()
    for name in "ab":
        with lb.capture(model, tmp_path / name, layer_ops=True):
            logits(model)
        model.model.layers[0].linear_attn.A_log.data[2] += 0.01
    found = lb.diff_captures(tmp_path / "a", tmp_path / "b")
    assert (found.op, found.array, found.head, found.inputs_differ) == (
        "gdn_gates",
        "A_log",
        2,
        True,
    )
