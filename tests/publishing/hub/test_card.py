import yaml
from huggingface_hub import ModelCard
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from matplotlib.image import imread

from samestep.config import load_recipe
from samestep.publishing.card import block, code, table, write_card

MARKDOWN = MarkdownIt("commonmark").enable("table")
MARKUP = "```\n# Title\n<script>x()</script> ![a](b) [c](d) | `e` {{ f }}\n---\nlicense: mit"
MARKUP_PIECES = st.lists(st.sampled_from([*"`|\\\n\r *#a", "```", "<b>", "[a](b)", "~~~"])).map("".join)


def card_of(run, folder, *arguments, **options):
    write_card(run, folder, *arguments, **options)
    return ModelCard((folder / "README.md").read_text(encoding="utf-8"))


def elements(text):
    return [token.type for top in MARKDOWN.parse(text) for token in [top, *(top.children or [])]]


def test_the_card_gives_recipe_data_scores_and_curve(finished_run, tmp_path):
    sources = [{"hub": "org/corpus", "weight": 3}, {"path": "local/plays.txt", "weight": 1}]
    overrides = {"model.pretrained": "org/base", "data.train": sources, "optim.lr": 1e-5, "optim.clip": None}
    run = finished_run(overrides, scores={"hellaswag/acc_norm": 0.295})
    card = card_of(run, tmp_path / "out", repo_id="me/tiny")

    assert (card.data.base_model, card.data.datasets) == ("org/base", ["org/corpus"])
    for fact in ("3.1250", "0.2950", "4,000", "`plays.txt`", "model='me/tiny'", "](loss.png)"):
        assert fact in card.text
    assert imread(tmp_path / "out" / "loss.png").std() > 0

    shown = next(token.content for token in MARKDOWN.parse(card.text) if token.info == "yaml")
    recipe = load_recipe(yaml.safe_load(shown))
    assert (recipe.optim, recipe.train, recipe.model) == (
        run.recipe().optim,
        run.recipe().train,
        run.recipe().model,
    )


def test_a_checkpoints_card_knows_nothing_of_later_steps(finished_run, tmp_path, no_curve):
    samples = [
        {"step": 2, "prompt": "p", "reply": "early words"},
        {"step": 4, "prompt": "p", "reply": "late words"},
    ]
    text = card_of(finished_run(samples=samples), tmp_path / "out", 3, revision="step-00000003").text

    for fact in ("3 of 4 planned", "| `val_loss` | 4.2500 | 2 |", "early words", "revision='step-00000003'"):
        assert fact in text
    assert "3.1250" not in text
    assert "late words" not in text


def test_a_relative_folder_is_not_taken_for_a_hub_model(finished_run, tmp_path, no_curve):
    (tmp_path / "models" / "base").mkdir(parents=True)
    card = card_of(finished_run({"model.pretrained": "models/base"}), tmp_path / "out")
    assert card.data.base_model is None
    assert "models/" not in card.content


def test_phases_forks_and_tasks_show_no_folder(finished_run, tmp_path, no_curve):
    phase = {"start": 2, "data": {"train": ["/secret/late.txt", {"hub": "org/late"}], "seq_len": 2048}}
    keys = {"phases": [phase], "fork.run": "/secret/base", "eval.task_folder": "/secret/tasks"}
    card = card_of(finished_run(keys, scores={"tasks/piqa/acc": 0.625, "val_bpb": 1.5}), tmp_path / "out")

    assert "secret" not in card.content and card.data.datasets == ["org/late"]
    for fact in ("after step 2 | `late.txt`", "2,048 tokens", "`tasks/piqa/acc` | 0.6250", "`val_bpb` | 1.5"):
        assert fact in card.text


def test_users_text_adds_no_markup(finished_run, tmp_path, no_curve):
    def card_with(text):
        run = finished_run(
            {"data.train": [{"hub": "org/corpus", "name": text}], "samples.prompts": [text]},
            samples=[{"step": 4, "prompt": text, "reply": text}],
            scores={f"val_loss/{text}": 3.0},
            data_notes=[text],
        )
        return card_of(run, tmp_path / "out")

    plain, marked = card_with("plain"), card_with(MARKUP)
    assert elements(marked.text) == elements(plain.text)
    assert marked.data.to_dict() == plain.data.to_dict()
    assert MARKUP + "\n" in [token.content for token in MARKDOWN.parse(marked.text)]


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(MARKUP_PIECES)
def test_any_text_stays_one_block_or_one_cell(text):
    assert elements(block(text) + "\n\nafter") == elements("```\nx\n```\n\nafter")
    assert elements(table(["a", "b"], [[code(text), "c"]])) == elements("a | b\n-|-\n`x` | c")
