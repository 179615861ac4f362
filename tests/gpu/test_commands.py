"""The README's commands for the emulator."""

import re

import pytest

from tests.gpu.parts import emulated, needs
from tests.scripts import ROOT, run_python

pytestmark = [emulated, needs(1)]

PLANTED = """
import os, time
import gpu_emulator, pytest, torch

pytestmark = pytest.mark.gpus(1)

def test_loses_the_gpu():
    gpu_emulator.fail_device()
    torch.ones(1).cuda()

def test_crashes():
    torch.ones(1).cuda()
    os._exit(3)

def test_finds_the_results_so_far():
    assert "status 3" in open(os.environ["TABLE"]).read()
"""


def test_the_gpu_check_goes_on_after_failures_and_needs_no_ray(tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError('there is no Ray here')")
    (tmp_path / "test_planted.py").write_text(PLANTED)
    (tmp_path / "test_broken.py").write_text("import missing")
    table, own = tmp_path / "table.md", ROOT / "tests/gpu/test_training.py"
    options = ["--tests", *sorted(tmp_path.glob("test_*.py")), own, "--rounds=1", f"--out={table}"]
    options += ["-k", "planted or (results_pred and default and two)"]
    command = ["-m", "gpu_emulator", 1, "-m", "release_tests.gpu_check", *options]
    with pytest.raises(AssertionError, match="fail: 3, pass: 6"):
        run_python(*command, PYTHONPATH=str(tmp_path), TABLE=str(table))
    heading, _, _, _, *lines, _, _ = table.read_text().splitlines()
    assert re.match(r"On 1 x Emulated GPU .* not GPU results", heading)
    rows = {name.rpartition("::")[2]: rest for name, *rest in (x[2:-2].split(" | ") for x in lines)}
    assert rows["test_loses_the_gpu"][0] == "fail" and "ECC" in rows["test_loses_the_gpu"][1]
    assert rows["test_finds_the_results_so_far"][0] == "pass"
    assert ["pass", "its workers share one GPU"] in rows.values()
    for model in ("transformer", "ResNet"):
        for precision in ("fp16", "bf16"):
            assert "of a plain AMP loop's" in rows[f"one worker: tiny {model} in {precision}"][1]


def test_the_demo_improves_its_population():
    output = run_python("-m", "gpu_emulator", 2, "-m", "integration.pbt", "--gpu", "--epochs=4")
    last = [float(found) for found in re.findall(r"epoch  4 .* accuracy ([\d.]+)", output)]
    assert len(last) == 4 and max(last) > 0.85 and "from epoch" in output
