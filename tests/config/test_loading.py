from pathlib import Path

import pytest
import yaml

from samestep import InputError, load_recipe, recipes


@pytest.fixture
def write(tmp_path):
    def write(text, encoding="utf-8"):
        path = tmp_path / "mine.yaml"
        path.write_text(text, encoding=encoding)
        return path

    return write


def test_the_defaults_are_the_documented_contract():
    contract = yaml.safe_load("""
        seed: 0
        model: {pretrained: null, arch: gpt2}
        data: {kind: text, val: [], seq_len: 1024, shuffle: true}
        train: {batch_tokens: 524288, micro_batch_size: auto, precision: auto, compile: auto,
                stop_at_step: null}
        optim: {name: adamw, lr: 6.0e-4, betas: [0.9, 0.95], eps: 1.0e-8, weight_decay: 0.1, clip: 1.0,
                implementation: auto}
        schedule: {name: cosine, warmup_steps: 0, min_lr_ratio: 0}
        tuning: {method: full}
        parallel: {pipeline_stages: 1}
        eval: {every: 250, tokens: 10485760}
        checkpoint: {every: 1000, keep: 2}
        wandb: {project: null}
        hub: {repo_id: null, private: true}
    """)
    assert load_recipe(contract) == load_recipe({})


def test_a_file_needs_only_some_keys_and_names_the_run(write):
    recipe = load_recipe(write("optim: {lr: 3e-4}\ndata:\n  train: a.txt\n  chat:\nwandb:\n"))

    assert recipe.run_dir == "runs/mine"
    assert (recipe.optim.lr, recipe.optim.clip) == (0.0003, 1.0)
    assert [source.path for source in recipe.data.train] == ["a.txt"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_a_windows_editor_is_read(write, encoding):
    assert load_recipe(write("run_dir: runs/é\r\n", encoding)).run_dir == "runs/é"


def test_a_mapping_may_hold_paths_and_is_left_unchanged():
    tree = {"run_dir": Path("a"), "data": {"train": (Path("b"), {"path": Path("c"), "weight": 2})}}
    recipe = load_recipe(tree, ["data.seq_len=8"])

    assert [recipe.run_dir, *(source.path for source in recipe.data.train)] == ["a", "b", "c"]
    assert list(tree["data"]) == ["train"]


@pytest.mark.parametrize("name", [entry.name for entry in recipes() if entry.kind == "recipe"])
def test_a_bundled_recipe_loads_and_survives_being_stored(name):
    recipe = load_recipe(name)

    assert recipe.data.train
    assert load_recipe(recipe.model_dump(mode="json")) == load_recipe(recipe) == recipe


def test_no_recipe_means_the_quickstart_but_an_empty_name_is_refused():
    assert load_recipe() == load_recipe("quickstart")
    with pytest.raises(InputError, match="an empty name is neither"):
        load_recipe("")


def test_a_file_wins_over_a_bundled_name_but_a_folder_does_not(tmp_path, monkeypatch):
    bundled = load_recipe("quickstart")
    monkeypatch.chdir(tmp_path)
    Path("quickstart").mkdir()
    assert load_recipe("quickstart") == bundled

    Path("quickstart").rmdir()
    Path("quickstart").write_text("seed: 41")
    assert load_recipe("quickstart").seed == 41


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("quikstart", "Did you mean quickstart?"),
        ("quickstart.yaml", "Did you mean quickstart?"),
        ("x" * 5000, "`samestep recipes` lists those"),
        ("cpu_ddp", "is a layout, not a recipe"),
    ],
    ids=["misspelt", "suffixed", "too long", "layout"],
)
def test_a_wrong_name_gets_a_way_forward(name, message):
    with pytest.raises(InputError) as caught:
        load_recipe(name)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a recipe is a YAML mapping"),
        ("- a\n", "a recipe is a YAML mapping"),
        ("seed: 1\noptim: {lr: 1\n", "line 3: not valid YAML"),
        ("seed: 1\nseed: 2\n", "line 2: not valid YAML: seed is set twice"),
        ("seed: !!python/name:os.sep\n", "line 1: not valid YAML"),
        ("#" * (2 << 20), "over 1 MiB"),
    ],
    ids=["empty", "list", "unclosed", "twice", "python", "huge"],
)
def test_a_file_that_is_no_recipe_is_refused_by_name(write, text, message):
    with pytest.raises(InputError, match=rf"mine\.yaml.*{message}"):
        load_recipe(write(text))
