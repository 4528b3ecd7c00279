import json
import re
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from samestep import load_recipe
from samestep.cli import main
from tests.tiny import curve

ROOT = Path(__file__).resolve().parents[2]


def test_it_lists_every_file_under_its_heading_with_its_opening_comment(capsys):
    assert main(["recipes"]) == 0
    parts = capsys.readouterr().out.split("Layouts")

    for folder, part in zip(["configs", "accelerate_configs"], parts, strict=True):
        listed = dict(line.split(maxsplit=1) for line in part.splitlines()[1:])
        comments = {path.stem: path.read_text().splitlines()[0] for path in (ROOT / folder).glob("*.yaml")}
        assert comments
        assert {name: f"# {summary}" for name, summary in listed.items()} == comments


def test_a_printed_recipe_is_the_same_recipe(capsys, tmp_path):
    assert main(["recipes", "quickstart"]) == 0
    copy = tmp_path / "quickstart.yaml"
    copy.write_text(capsys.readouterr().out)

    assert load_recipe(copy) == load_recipe("quickstart")


def test_a_layout_s_path_can_be_given_to_the_launcher(capsys):
    assert main(["recipes", "cpu_ddp", "--path"]) == 0
    assert Path(capsys.readouterr().out.strip()).samefile(ROOT / "accelerate_configs" / "cpu_ddp.yaml")


def test_an_unknown_name_is_one_message_and_exit_2(capsys):
    assert main(["recipes", "quikstart"]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert "Did you mean quickstart?" in err


def words_of_make_train():
    planned = ["make", "--dry-run", "--no-print-directory", "train"]
    done = subprocess.run(planned, cwd=ROOT, capture_output=True, text=True, check=True)
    [words] = re.findall(r'/samestep" (.*)', done.stdout)
    return words.split()


def test_make_train_is_one_command_on_the_quickstart_s_data_in_a_folder_of_its_own():
    command, name = words_of_make_train()
    recipe, quickstart = load_recipe(name), load_recipe("quickstart")

    assert command == "train"
    for key in ("tokenizer", "data", "eval", "train"):
        assert getattr(recipe, key) == getattr(quickstart, key)
    assert recipe.run_dir != quickstart.run_dir


@pytest.mark.slow
def test_make_train_ends_at_a_loss_of_1_5_or_less_and_writes_words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(words_of_make_train()) == 0
    [run] = Path("runs").iterdir()
    assert curve(run, "val_loss")[-1] <= 1.5

    # The whole validation split, by Transformers alone.
    text = Path("data/pydoc.txt").read_bytes()
    rows = torch.tensor(list(text[-len(text) // 20 :])).unfold(0, 128, 128)
    with torch.no_grad():
        assert AutoModelForCausalLM.from_pretrained(run / "model")(rows, labels=rows).loss <= 1.5

    known = set(re.findall("[a-z]{3,}", text.decode().lower()))
    replies = [json.loads(line)["reply"] for line in (run / "samples.jsonl").read_text().splitlines()]
    written = re.findall("[a-z]{3,}", " ".join(replies).lower())
    assert sum(word in known for word in written) >= max(0.75 * len(written), 10)


@pytest.mark.slow
def test_the_offline_tuning_recipes_go_on_from_the_instruct_quickstart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    brief = ["train.steps=2", "schedule.warmup_steps=0", "eval.tokens=1024", "samples.max_new_tokens=1"]
    for name in ("instruct", "qlora", "distill"):
        assert main(["train", f"{name}-quickstart", *brief]) == 0
        first, last = curve(f"runs/{name}-quickstart", "val_loss")
        assert last < first, name

    # So young a model learns no preference that holds for other pairs, so it is given one row twice.
    words = [
        "data.train=runs/pair.jsonl",
        "data.val_fraction=0",
        "data.seq_len=128",
        "train.batch_tokens=128",
    ]
    assert main(["train", "dpo-quickstart", *brief, "train.steps=1", "run_dir=runs/bundled"]) == 0
    Path("runs/pair.jsonl").write_text(
        json.dumps({"prompt": "Months?", "chosen": "Twelve.", "rejected": "Ten."})
    )
    assert main(["train", "dpo-quickstart", *brief, *words]) == 0
    assert curve("runs/dpo-quickstart", "reward_accuracy") == [0, 1]
