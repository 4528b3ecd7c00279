import pytest

from samestep import InputError, load_recipe

BASE = """
run_dir: runs/elsewhere
model: {config: {n_layer: 2, n_head: 2}}
data: {train: {path: a.txt, weight: 2}, seq_len: 64}
train: {steps: 10, batch_tokens: 128}
optim: {lr: 0.1, clip: 2}
wandb: {project: mine}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, base=BASE):
        (tmp_path / "base.yaml").write_text(base)
        (tmp_path / "child.yaml").write_text(f"extends: base.yaml\n{text}")
        return load_recipe(tmp_path / "child.yaml", overrides)

    return load


def test_the_result_is_the_recipe_written_out(load):
    own = "model: {config: {n_layer: 3}}\ndata: {train: {path: b.txt}}\ntrain: {epochs: 2}\noptim: {lr: 0.2}"
    whole = {
        "run_dir": "runs/child",
        "seed": 4,
        "model": {"config": {"n_layer": 3, "n_head": 2}},
        "data": {"train": "b.txt", "seq_len": 64},
        "train": {"epochs": 2, "batch_tokens": 128},
        "optim": {"lr": 0.2, "clip": 2},
        "wandb": {"project": "mine"},
    }
    assert load(own, "seed=4") == load_recipe(whole)


def test_a_chain_goes_through_folders_to_a_bundled_recipe(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "base.yaml").write_text("{extends: quickstart, seed: 1, optim: {lr: 0.5}}")
    (tmp_path / "sub/a.yaml").write_text("{extends: ../base.yaml, seed: 2}")

    expected = load_recipe("quickstart", ["seed=2", "optim.lr=0.5", "run_dir=runs/a"])
    assert load_recipe(tmp_path / "sub/a.yaml") == expected
    assert load_recipe({"extends": tmp_path / "sub/a.yaml", "run_dir": "runs/a"}) == expected


def test_another_architecture_with_keys_of_its_own_inherits_none(load):
    assert load("model: {arch: llama, config: {hidden_size: 8}}").model.config == {"hidden_size": 8}
    assert load("model: {arch: gpt2, config: {n_head: 1}}").model.config == {"n_layer": 2, "n_head": 1}
    assert load("model: {arch: gptj}").model.config == {"n_layer": 2, "n_head": 2}
    assert load("model: {config: null}").model.config == {}


def test_null_resets_and_a_blank_inherits(load):
    recipe = load("wandb: null\noptim:\n  # lr: 3\n")
    assert (recipe.wandb.project, recipe.optim.lr) == (None, 0.1)


@pytest.mark.parametrize(
    ("own", "base", "message"),
    [
        ("", "extends: child.yaml", r"circle, as .*child.yaml extends .*base.yaml extends .*child.yaml"),
        ("", "extends: gone.yaml", r"base.yaml: extends: gone.yaml is neither"),
        ("", "extends: [a, b]", r"base.yaml: extends: should be one file"),
        ("", "a: [", r"base.yaml, line 1: not valid YAML"),
        ("optim: {clip: 1}", "optim: {lrr: 1}", r"base.yaml: optim.lrr: unknown key"),
        ("optim: {lr: x}", "optim: {lr: 1}", r"child.yaml: optim.lr: should be a number"),
        ("", "data: {train: [{path: a, weight: 0}]}", r"base.yaml: data.train.weight \(entry 1\)"),
    ],
)
def test_a_refusal_names_the_file_at_fault(load, own, base, message):
    with pytest.raises(InputError, match=message):
        load(own, base=base)


@pytest.mark.parametrize("override", ["optim.lr=x", "extends=quickstart"])
def test_no_file_is_blamed_for_an_override(load, override):
    with pytest.raises(InputError, match=f"^{override.partition('=')[0]}: "):
        load("", override)
