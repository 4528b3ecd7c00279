import pytest

from samestep import verify
from tests.launching import launch, recipe_file
from tests.tiny import tiny_recipe

# A fault of the kind that Adam hides from the loss: DDP's mean is taken for a sum.
MISSCALED = """
import sys
from samestep.cli import main
from samestep.parallel.layout import Layout

backward = Layout.backward
Layout.backward = lambda self, loss: backward(self, loss / self.data_size)
sys.exit(main())
"""


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_passes_on_one_process_with_dropout_asked_for(tmp_path, text, precision):
    found = verify(
        tiny_recipe(tmp_path / "run", text, train__precision=precision, model__config__resid_pdrop=0.5)
    )
    assert found.passed
    assert len(found.differences) == 12
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_passes_under_zero_3(tmp_path, text):
    pytest.importorskip("deepspeed")
    recipe = recipe_file(tiny_recipe(tmp_path / "run", text), tmp_path / "recipe.yaml")
    done = launch("cpu_zero3", "-m", "samestep", "verify", recipe)
    assert done.returncode == 0, done.stderr
    assert "zero3, 2 processes on cpu, fp32\n" in done.stdout
    assert "PASSED" in done.stdout


@pytest.mark.slow
def test_fails_when_a_gradient_is_misscaled(tmp_path, text):
    (tmp_path / "faulty.py").write_text(MISSCALED)
    recipe = recipe_file(tiny_recipe(tmp_path / "run", text), tmp_path / "recipe.yaml")
    done = launch("cpu_ddp", tmp_path / "faulty.py", "verify", recipe)
    assert done.returncode != 0
    assert "FAILED" in done.stdout
    assert "5.0e-01" in next(line for line in done.stdout.splitlines() if line.startswith("grad_norm"))
