import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from samestep.cli import main
from samestep.config.services import Hub
from samestep.errors import InputError
from samestep.publishing.hub import check_access, push
from tests.publishing.hub.stand_in import READ_TOKEN, TOKEN, Commit, Repo

pytestmark = pytest.mark.usefixtures("no_curve")


def test_what_arrives_loads_with_the_same_logits(hub, finished_run, model, tmp_path, capsys):
    assert main(["push", str(finished_run().path), "me/tiny"]) == 0

    assert capsys.readouterr().out.splitlines()[-1] == f"{hub.url}/me/tiny/tree/main"
    arrived = AutoModelForCausalLM.from_pretrained(hub.download("me/tiny", "main", tmp_path / "arrived"))
    ids = torch.arange(16)[None]
    assert torch.equal(arrived(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("overrides", "words", "private"),
    [
        ([], ["me/tiny"], True),
        ([], ["tiny"], True),
        ([], ["me/tiny", "--public"], False),
        (["hub={repo_id: me/tiny, private: false}"], [], False),
        (["hub={repo_id: me/tiny, private: false}"], ["--private"], True),
        (["hub={repo_id: me/other, private: false}"], ["me/tiny"], True),
    ],
)
def test_a_repository_is_private_unless_asked(hub, finished_run, overrides, words, private):
    assert main(["push", str(finished_run(overrides).path), *words]) == 0
    assert hub.repos["me/tiny"].private is private


@pytest.mark.parametrize("named", [False, True])
def test_code_is_pushed_only_with_a_model_that_names_it(hub, finished_run, named):
    run = finished_run()
    (run.model / "modeling_mine.py").write_text("raise SystemExit\n")
    if named:
        config = json.loads((run.model / "config.json").read_text())
        config["auto_map"] = {"AutoModelForCausalLM": "modeling_mine.Mine"}
        (run.model / "config.json").write_text(json.dumps(config))
    push(run.path, "me/tiny")

    files = hub.repos["me/tiny"].files("main")
    assert ("modeling_mine.py" in files, b"trust_remote_code=True" in files["README.md"]) == (named, named)


def test_an_existing_public_repository_gets_a_warning(hub, capsys):
    hub.repos["me/tiny"] = Repo(private=False)
    check_access(Hub(repo_id="me/tiny"))
    assert "is public" in capsys.readouterr().err


def test_older_weights_are_replaced_and_other_files_stay(hub, finished_run):
    old = dict.fromkeys(
        ["LICENSE", "model-00001-of-00002.safetensors", "pytorch_model.bin", "vocab.json"], b""
    )
    hub.repos["me/tiny"] = Repo(True, {"main": Commit(old)})
    push(finished_run().path, "me/tiny")

    names = {"LICENSE", "README.md", "config.json", "generation_config.json", "model.safetensors"}
    assert set(hub.repos["me/tiny"].files("main")) == names


def test_a_branch_whose_upload_failed_does_not_show_mains_model(hub, finished_run):
    run = finished_run()
    push(run.path, "me/tiny")
    hub.fail("/commit/", 500)
    with pytest.raises(ConnectionError):
        push(run.path, "me/tiny", revision="trial/2")
    assert hub.repos["me/tiny"].files("trial/2") == {}


def test_no_token_state_or_path_leaves_the_machine(hub, finished_run, tmp_path):
    base, words = tmp_path / "my models" / "base", tmp_path / "words"
    run = finished_run(
        {
            "model.pretrained": str(base),
            "tokenizer": str(words),
            "eval.hellaswag": str(tmp_path / "items.jsonl"),
            "data.val": [str(tmp_path / "my data" / "held.txt")],
            "data.chat.template": str(tmp_path / "template.jinja"),
            "wandb.notes": "a secret plan",
        },
        samples=[{"step": 4, "prompt": "My token is", "reply": TOKEN}],
        scores={f"val_loss/{tmp_path}/my data/held.txt": 3.0},
        data_notes=[f"{tmp_path}/corpus/plays.txt: 10 rows", f"{tmp_path}/my data/held.txt: 2 rows"],
    )
    settings = {"name_or_path": str(words), "vocab_file": "words/v.json", "token": TOKEN, "eos_token": "/a/b"}
    (run.model / "tokenizer_config.json").write_text(json.dumps(settings))
    for name in ("optimizer.safetensors", "optimizer.pt", ".env", "notes.txt"):
        (run.model / name).write_text("a secret file")
    push(run.path, "me/tiny")

    received = hub.everything_received()
    for private in (TOKEN, tmp_path.name, "my models", "my data", "corpus/", "words/", "a secret"):
        assert private.encode() not in received
    assert json.loads(hub.repos["me/tiny"].files("main")["tokenizer_config.json"]) == {"eos_token": "/a/b"}


def test_a_sentencepiece_model_loses_its_training_paths_and_keeps_its_ids(hub, finished_run, tmp_path):
    import sentencepiece

    run, text = finished_run(), "the quick brown fox jumps over the lazy dog"
    (tmp_path / "text.txt").write_text(text)
    sentencepiece.SentencePieceTrainer.train(
        input=tmp_path / "text.txt", model_prefix=run.model / "tokenizer", vocab_size=30, minloglevel=2
    )
    local = (run.model / "tokenizer.model").read_bytes()
    push(run.path, "me/tiny")

    arrived = hub.repos["me/tiny"].files("main")["tokenizer.model"]
    assert tmp_path.name.encode() in local
    assert tmp_path.name.encode() not in arrived
    before, after = (sentencepiece.SentencePieceProcessor(model_proto=proto) for proto in (local, arrived))
    assert after.encode(text) == before.encode(text)


@pytest.mark.parametrize(
    ("token", "said"), [("hf_" + "wrong" * 7, "401"), (READ_TOKEN, "403"), ("", "login")]
)
def test_a_token_that_cannot_write_is_refused(hub, monkeypatch, token, said):
    hub.repos["me/tiny"] = Repo(private=True)
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(InputError, match=f"hub.repo_id.*{said}.*HF_TOKEN"):
        check_access(Hub(repo_id="me/tiny"))


def test_a_refusal_exits_2_and_does_not_repeat_the_token(hub, finished_run, capsys):
    run = finished_run()
    hub.fail("/commit/", 401)
    assert main(["push", str(run.path), "me/tiny"]) == 2

    message = capsys.readouterr().err
    assert "401" in message
    assert TOKEN not in message


def test_a_failed_push_leaves_the_run_as_it_was_and_can_be_repeated(hub, finished_run, capsys):
    run = finished_run()
    before = {path: path.is_file() and path.read_bytes() for path in run.path.rglob("*")}
    hub.fail("/commit/", 500)
    assert main(["push", str(run.path), "me/tiny"]) == 1
    assert "500" in capsys.readouterr().err
    assert {path: path.is_file() and path.read_bytes() for path in run.path.rglob("*")} == before

    hub.recover()
    assert main(["push", str(run.path), "me/tiny"]) == 0
    assert "model.safetensors" in hub.repos["me/tiny"].files("main")


def test_an_endpoint_that_serves_only_commits_is_enough(hub, finished_run):
    for call in ("/auth-check", "/tree/", "/commits/"):
        hub.fail(call, 404)
    push(finished_run().path, "me/tiny", revision="trial")
    assert "model.safetensors" in hub.repos["me/tiny"].files("trial")


def test_an_outage_at_the_start_only_warns(hub, capsys):
    hub.fail("/", 503)
    check_access(Hub(repo_id="me/tiny"))
    assert "unchecked" in capsys.readouterr().err


def test_a_hub_that_never_answers_is_refused_at_the_start(hub, monkeypatch):
    monkeypatch.setattr("samestep.publishing.connection.SILENCE_SECONDS", 0.05)
    hub.shutdown()  # the port stays open
    with pytest.raises(InputError, match=r"no answer.*hub\.repo_id=null"):
        check_access(Hub(repo_id="me/tiny"))


def test_nothing_is_sent_without_a_repository_or_on_a_dry_run(hub):
    check_access(Hub())
    check_access(Hub(repo_id="me/tiny"), dry_run=True)
    assert hub.requests == []


def test_bad_arguments_are_refused_before_anything_is_sent(hub, finished_run, tmp_path):
    run = finished_run()
    with pytest.raises(InputError, match="OWNER/NAME"):
        push(run.path, "https://example.org/me/tiny")
    with pytest.raises(InputError, match="OWNER/NAME"):
        push(run.path)
    with pytest.raises(InputError, match=r"run\.json"):
        push(tmp_path, "me/tiny")

    (run.model / "model.safetensors").unlink()
    with pytest.raises(InputError, match="no whole model"):
        push(run.path, "me/tiny")
    assert hub.requests == []
