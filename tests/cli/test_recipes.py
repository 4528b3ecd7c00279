from pathlib import Path

from samestep import load_recipe
from samestep.cli import main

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
