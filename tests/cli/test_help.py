import pkgutil
import subprocess
import sys

import pytest

import samestep
from samestep import cli

HEAVY = ("torch", "transformers", "accelerate", "deepspeed", "datasets", "wandb", "matplotlib")
COMMANDS = [
    module.name.rstrip("_").replace("_", "-")
    for module in pkgutil.iter_modules(cli.__path__)
    if not module.name.startswith("_")
]


def exits(*words):
    with pytest.raises(SystemExit) as caught:
        cli.main(words)
    return caught.value.code


@pytest.mark.parametrize("words", ["--help", "recipes"])
def test_it_answers_without_importing_a_heavy_library(words):
    command = [sys.executable, "-X", "importtime", "-m", "samestep", words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "samestep.cli" in imported
    assert imported.isdisjoint(HEAVY)
    assert words == "recipes" or imported.isdisjoint(["pydantic", "yaml", "numpy"])


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_is_listed_and_has_help(command, capsys):
    assert exits("--help") == 0
    assert f"    {command}" in capsys.readouterr().out

    assert exits(command, "--help") == 0
    assert capsys.readouterr().out.startswith(f"usage: samestep {command} ")


def test_completion_offers_every_public_name():
    assert set(samestep.__all__) <= set(dir(samestep))


def test_the_version_is_the_package_s(capsys):
    assert exits("--version") == 0
    assert capsys.readouterr().out == f"samestep {samestep.__version__}\n"


@pytest.mark.parametrize("words", [[], ["trian"], ["--", "recipes"], ["recipes", "--bogus"]])
def test_a_wrong_command_line_exits_with_2(words, capsys):
    assert exits(*words) == 2
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("first", "frozen"), [("", True), ("sys.modules['torch'] = sys", False)])
def test_train_freezes_its_imports_only_in_a_process_of_its_own(first, frozen):
    script = f"""
import gc, sys
from samestep.cli.train import _unseen_by_the_collector
{first}
before = gc.get_freeze_count()
with _unseen_by_the_collector():
    pass
print(gc.isenabled(), gc.get_freeze_count() > before)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout == f"True {frozen}\n"
