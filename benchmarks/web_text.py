"""The time to nanoGPT's best loss on web text, with a BPE vocabulary and as many parameters."""

import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, Run, python, samestep
from benchmarks.race import cpu_recipe, race, write_splits

# With this many pieces nanoGPT's model has 1.06M parameters, and speedrun-char's 1.02M.
VOCABULARY = 2048
# Each is the best of three settings, on `write_corpus` of the training documents alone.
THEIR_RATE = 2e-3
OUR_KEYS = {
    "optim.groups": [{"match": "embed_tokens", "lr": 0.3}, {"match": "lm_head", "lr": 0.005}],
    "train.steps": 360,  # a tenth more than reached nanoGPT's loss there
}


def measure(documents: Path, checkout: Path | None, repeats: int, compiling: bool) -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        texts = [json.loads(line)["text"] for line in documents.read_bytes().splitlines()]
        corpus = write_corpus(texts, Path(scratch))
        theirs = partial(cpu_recipe, checkout, corpus / "splits", rate=THEIR_RATE) if checkout else None
        name = f"{documents.name} in {VOCABULARY:,} pieces"
        return [race(name, partial(_ours, corpus), theirs, repeats, "6 times sooner", compiling)]


def write_corpus(texts: list[str], folder: Path) -> Path:
    """The last tenth of the documents is held out, from the tokenizer too."""
    from tokenizers import Tokenizer

    cut, lines, out = len(texts) * 9 // 10, folder / "train.jsonl", folder / "tokenizer"
    lines.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts[:cut]))
    python("-m", "samestep", "train-tokenizer", lines, "--out", out, "--vocab-size", VOCABULARY)

    tokenizer = Tokenizer.from_file(str(out / "tokenizer.json"))
    end = tokenizer.token_to_id("</s>")
    ids = [np.array([*tokenizer.encode(text, add_special_tokens=False).ids, end]) for text in texts]
    write_splits(folder / "splits", np.concatenate(ids[:cut]), np.concatenate(ids[cut:]), VOCABULARY)
    return folder


def _ours(corpus: Path, seed: int, out: Path) -> Run:
    data = {"tokenizer": corpus / "tokenizer", "data.train": corpus / "splits", "seed": seed}
    return samestep("speedrun-char", out, {**data, "samples.prompts": [], **OUR_KEYS})
