"""A run's folder, named as the model."""

import pytest

from samestep.checkpoint.run_folder import RunFolder
from samestep.evaluation.evaluate import evaluate
from samestep.inference.generate import generate


@pytest.mark.parametrize(("overrides", "status"), [([], 0), (["train.stop_at_step=2"], 75)])
def test_a_finished_or_stopped_run_scores_and_writes_as_it_last_did_in_training(
    tmp_path, monkeypatch, prose, hellaswag_records, jsonl, command, overrides, status
):
    monkeypatch.chdir(tmp_path)
    items = jsonl(hellaswag_records)
    (tmp_path / "train.txt").write_text(prose, encoding="utf-8")
    (tmp_path / "val.txt").write_text("sixteen letters." * 4)
    (tmp_path / "recipe.yaml").write_text(
        """
        run_dir: run
        tokenizer: bytes
        model:
          arch: gpt2
          config: {n_layer: 1, n_embd: 16, n_head: 2, n_positions: 256, initializer_range: 0.3}
        data: {train: [train.txt], val: [val.txt], seq_len: 16}
        train: {steps: 3, batch_tokens: 256}
        phases: [{start: 2, data: {seq_len: 32}}]
        eval: {every: 2, hellaswag: records.jsonl, hellaswag_convention: nanogpt}
        samples: {prompts: [The name], greedy: true, max_new_tokens: 24}
        """
    )

    assert command("train", "recipe.yaml", *overrides).status == status

    run = RunFolder(tmp_path / "run")
    last, scores = run.metrics()[-1], evaluate("run", data=items, convention="nanogpt").as_dict()
    assert scores == {name: last[f"hellaswag/{name}"] for name in scores}
    assert evaluate("run", "loss", data="val.txt").loss == pytest.approx(last["val_loss"], rel=1e-5)
    assert generate("run", "The name", greedy=True, max_new_tokens=24) == run.samples()[-1]["reply"]
