"""A backward kernel of the gated delta rule is checked through files, with no torch."""

import subprocess
import sys

PROGRAM = """
import sys
from pathlib import Path

sys.modules["torch"] = None
import safetensors.numpy

from lastbit.checker import export_cases, verify_cases

folder = Path(sys.argv[1])
small = {"dtypes": "float32", "sizes": 16, "heads": 2, "quick": True}
export_cases("gated_delta_rule", folder, supports=("gradients", "state_gradients"), **small)
for answers in ("oracle", "twin"):
    files = map(safetensors.numpy.load_file, (folder / answers).iterdir())
    gradients = {name for file in files for name in file if name.startswith("grad_")}
    assert gradients == {f"grad_{name}" for name in (*"qkvg", "beta", "initial_state")}
verify_cases(folder, folder / "twin").assert_ok()

spoiled = 0
for path in (folder / "twin").iterdir():
    results = safetensors.numpy.load_file(path)
    if "grad_beta" in results:
        safetensors.numpy.save_file(results | {"grad_beta": 1.05 * results["grad_beta"]}, path)
        spoiled += 1
verdict = verify_cases(folder, folder / "twin")
assert spoiled and not verdict.ok and "grad_beta" in str(verdict), verdict
"""


def test_the_exported_twins_gradients_pass_and_scaled_ones_fail(tmp_path):
    subprocess.run([sys.executable, "-c", PROGRAM, str(tmp_path)], check=True)
