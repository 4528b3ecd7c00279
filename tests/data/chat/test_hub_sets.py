"""Hub data sets, with local folders standing in for the Hub."""

import runpy
import shutil
from pathlib import Path

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq

from samestep.config.loading import load_recipe

SCRIPT = Path(__file__).parents[3] / "dataset" / "instructions.py"


def test_a_hub_data_sets_splits_train_and_validate(chat, jsonl, said, tmp_path):
    jsonl([said("user: Q", "assistant: 2024-01-02"), said()], "set/train.jsonl")
    jsonl([said("user: Q", "assistant: 007")], "set/test.jsonl")
    hub = str(tmp_path / "set")
    opened = chat({"hub": hub}, val={"hub": hub, "split": "test"})

    assert [example.trained for example in opened.train] == [["2024-01-02<|im_end|>"]]
    assert [example.trained for example in opened.val] == [["007<|im_end|>"]]
    assert "train.jsonl, line 2" in opened.notes


def test_the_seven_sets_are_fetched_to_where_the_recipe_reads_them(chat, jsonl, tmp_path, monkeypatch):
    reply = 'print("好\\n")'
    for repo in ["train_1M_CN", "train_0.5M_CN", "school_math_0.25M"]:
        jsonl([{"instruction": "Q", "input": "", "output": reply}], f"hub/BelleGroup/{repo}/data.json")
    turns = {"instruction": "Human: Q\nAssistant:", "input": "", "output": reply}
    jsonl([turns], "hub/BelleGroup/multiturn_chat_0.8M/data.json")
    jsonl([{"instruction": "Q", "answer": reply}], "hub/Graverman/Instruct-to-Code/data.json")
    shared = {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": reply}]}
    jsonl([[shared]], "hub/RyokoAI/ShareGPT52K/sg_90k_part1.json")
    jsonl([[shared]], "hub/RyokoAI/ShareGPT52K/old/sg_52k.json")
    table = jsonl([], "hub/yizhongw/self_instruct/self_instruct/train/0000.parquet")
    pq.write_table(pa.Table.from_pylist([{"prompt": "Q", "completion": f"{reply}<|endoftext|>"}]), table)

    def files(self, repo, **_):
        root = tmp_path / "hub" / repo
        return [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()]

    def download(repo, name, local_dir, **_):
        (local_dir / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / "hub" / repo / name, local_dir / name)

    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_files", files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    main = runpy.run_path(str(SCRIPT))["main"]
    assert main([]) == 0
    shutil.rmtree(tmp_path / "hub")
    assert main([]) == 0

    opened = chat(load_recipe("open-llama-7b-instruct").data.model_dump()["train"])
    assert [example.trained for example in opened.train] == [[f"{reply}<|im_end|>"]] * 7
