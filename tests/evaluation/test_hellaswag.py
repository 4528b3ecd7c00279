import copy
import json
import re
import statistics

import datasets
import pytest
import torch

from samestep.data.tokenizers import chars_tokenizer, from_transformers
from samestep.errors import InputError
from samestep.evaluation.hellaswag import HUB_SOURCE, HellaSwag, read_items
from samestep.model.scorer import LocalScorer

NAMES = ["acc", "acc_norm", "harness_acc", "harness_acc_norm"]


def naive_choices(model, stock_tokenizer, record):
    """The ending that each score picks, from one stock forward pass an ending."""

    def likelihoods(context, endings):
        start = len(stock_tokenizer.encode(context.rstrip()))
        for ending in endings:
            ids = torch.tensor(stock_tokenizer.encode(f"{context} {ending}"))
            with torch.no_grad():
                logits = model(ids[None]).logits[0, start - 1 : -1]
            yield logits.log_softmax(-1).gather(1, ids[start:, None])

    def cleaned(text):
        return re.sub(r"\[[^]]*\]", "", ". ".join(text.strip().split(" [title]"))).replace("  ", " ")

    query = cleaned(record["activity_label"] + ": " + record["ctx_a"] + " " + record["ctx_b"].capitalize())
    choices = [cleaned(ending) for ending in record["endings"]]
    plain, harness = list(likelihoods(record["ctx"], record["endings"])), list(likelihoods(query, choices))
    scores = [
        [each.sum() for each in plain],
        [each.mean() for each in plain],
        [each.sum() for each in harness],
        [each.sum() / len(choice) for each, choice in zip(harness, choices, strict=True)],
    ]
    return {name: int(torch.tensor(score).argmax()) for name, score in zip(NAMES, scores, strict=True)}


@pytest.fixture(scope="module")
def model(sharp_model, piece_tokenizer):
    return sharp_model(piece_tokenizer.vocab_size, "llama")


@pytest.fixture(scope="module")
def expected(model, piece_tokenizer, hellaswag_records):
    stock = piece_tokenizer.hf()
    choices = [naive_choices(model, stock, record) for record in hellaswag_records]

    scores = {"items": len(choices)}
    for name in NAMES:
        right = [
            int(choice[name] == r["label"]) for choice, r in zip(choices, hellaswag_records, strict=True)
        ]
        scores[name] = statistics.mean(right)
        scores[f"{name}_stderr"] = statistics.stdev(right) / len(right) ** 0.5
    return scores


@pytest.mark.parametrize("start_token", [False, True])
def test_each_score_picks_the_ending_that_a_naive_scorer_picks(
    model, piece_tokenizer, hellaswag_records, jsonl, start_token
):
    stock = piece_tokenizer.hf()
    stock.add_bos_token = start_token
    tokenizer = from_transformers(stock, "pieces")
    choices = [naive_choices(model, stock, record) for record in hellaswag_records]

    for name in NAMES:
        relabelled = [
            r | {"label": choice[name]} for r, choice in zip(hellaswag_records, choices, strict=True)
        ]
        scores = HellaSwag(read_items(str(jsonl(relabelled))), tokenizer).scores(LocalScorer(model), 512)

        assert [other for other in NAMES if getattr(scores, other) == 1] == [name]


@pytest.mark.parametrize(("ranks", "micro_batch_size"), [(1, 1), (2, 16), (3, 1000)])
def test_training_gets_the_same_scores_on_any_number_of_ranks(
    model, piece_tokenizer, hellaswag_records, jsonl, evaluator, on_ranks, expected, ranks, micro_batch_size
):
    hellaswag = evaluator(piece_tokenizer, {"eval.hellaswag": jsonl(hellaswag_records)})

    models = [copy.deepcopy(model) for _ in range(ranks)]
    results, _ = on_ranks(models, lambda scorer: hellaswag.scores(scorer, micro_batch_size))

    assert (
        results == [pytest.approx({f"hellaswag/{name}": value for name, value in expected.items()})] * ranks
    )


def test_the_command_reports_both_conventions(
    model, piece_tokenizer, hellaswag_records, jsonl, saved, command, expected
):
    words = ["eval", saved(model, piece_tokenizer), "--task", "hellaswag", "--data", jsonl(hellaswag_records)]

    assert json.loads(command(*words, "--json").out) == pytest.approx(expected)
    table = command(*words).out
    assert "24 items" in table
    assert re.search(rf"build-nanogpt +acc_norm +{expected['acc_norm']:.4f} ± ", table)
    assert re.search(rf"lm-evaluation-harness +harness_acc +{expected['harness_acc']:.4f} ± ", table)


def test_one_convention_needs_only_its_own_fields(
    model, piece_tokenizer, hellaswag_records, jsonl, evaluator
):
    bare = jsonl({key: record[key] for key in ("ctx", "endings", "label")} for record in hellaswag_records)
    keys = {"eval.hellaswag": bare, "eval.hellaswag_items": 5}

    nanogpt = evaluator(piece_tokenizer, keys | {"eval.hellaswag_convention": "nanogpt"})
    scores = nanogpt.scores(LocalScorer(model), 8)

    assert scores.pop("hellaswag/items") == 5
    assert set(scores) == {f"hellaswag/{name}{end}" for name in NAMES[:2] for end in ("", "_stderr")}
    with pytest.raises(InputError, match="line 1: no text in `activity_label`"):
        evaluator(piece_tokenizer, keys)


def test_a_model_that_gives_nan_gets_nothing_right(model, piece_tokenizer, hellaswag_records, jsonl):
    broken = copy.deepcopy(model)
    broken.model.norm.weight.data.fill_(torch.nan)
    hellaswag = HellaSwag(read_items(str(jsonl([hellaswag_records[0] | {"label": 0}]))), piece_tokenizer)

    assert hellaswag.scores(LocalScorer(broken), 512).acc == 0


def contents(read):
    return [(item.text("ctx"), item.text("ctx_b"), list(item.endings), item.label) for item in read]


@pytest.mark.parametrize("form", ["parquet", "csv of numpy", "csv of python", "csv of json"])
def test_tables_hold_the_same_items(hellaswag_records, tmp_path, form):
    spell = {"csv of python": repr, "csv of json": json.dumps}.get(form, list)
    table = datasets.Dataset.from_list(
        [
            record | {"label": str(record["label"]), "endings": spell(record["endings"])}
            for record in hellaswag_records
        ]
    )
    path = tmp_path / f"items.{form.split()[0]}"
    table.to_parquet(path) if form == "parquet" else table.to_csv(path)

    assert contents(read_items(str(path))) == [
        (record["ctx"], record["ctx_b"], record["endings"], record["label"]) for record in hellaswag_records
    ]


def test_a_typed_table_may_have_spaces_after_commas_and_a_label_with_a_point(tmp_path):
    (path := tmp_path / "items.csv").write_text(
        """label, ctx, ctx_b,endings\n2.0, A man, he,"['a', 'b', 'c', 'd']"\n"""
    )

    assert contents(read_items(str(path))) == [("A man", "he", ["a", "b", "c", "d"], 2)]


def test_the_hub_s_validation_split_is_fetched_once(hellaswag_records, jsonl, tmp_path, monkeypatch):
    (repository := tmp_path / "repository").mkdir()
    for split, records in [("validation", hellaswag_records[:3]), ("test", hellaswag_records[3:])]:
        datasets.Dataset.from_list(records).to_parquet(repository / f"{split}.parquet")
    monkeypatch.setattr(
        "samestep.evaluation.hellaswag.HUB_SOURCE", HUB_SOURCE.model_copy(update={"hub": str(repository)})
    )
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))

    fetched = read_items()
    (repository / "validation.parquet").unlink()

    assert (
        contents(fetched) == contents(read_items()) == contents(read_items(str(jsonl(hellaswag_records[:3]))))
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": ""}, "no label"),
        ({"label": None}, "no label"),
        ({"label": 4}, "0 to 3, but is 4"),
        ({"label": 1.5}, "0 to 3, but is 1.5"),
        ({"label": -1}, "0 to 3, but is -1"),
        ({"label": True}, "0 to 3, but is True"),
        ({"endings": ["a", "b", "c"]}, "should list 4 texts"),
        ({"endings": "a, b, c, d"}, "should list 4 texts"),
        ({"endings": "[" * 100_000}, "should list 4 texts"),
        ({"endings": ["a", "b", "c", None]}, "should list 4 texts"),
        ({"ctx": ""}, "context is empty"),
    ],
)
def test_a_bad_item_is_refused_by_line_before_training(
    byte_tokenizer, hellaswag_records, jsonl, evaluator, change, message
):
    path = jsonl([hellaswag_records[0], hellaswag_records[1] | change])

    with pytest.raises(InputError, match=rf"eval\.hellaswag: .*records\.jsonl, line 2: .*{message}"):
        evaluator(byte_tokenizer, {"eval.hellaswag": path})


def test_a_tokenizer_that_lacks_a_character_is_refused_before_training(hellaswag_records, jsonl, evaluator):
    with pytest.raises(InputError, match=r"line 1: HellaSwag needs a tokenizer .*\[.*eval\.hellaswag=false"):
        evaluator(chars_tokenizer(list("abc ")), {"eval.hellaswag": jsonl(hellaswag_records)})
