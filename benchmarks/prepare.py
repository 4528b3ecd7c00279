"""`samestep prepare` beside bare tiktoken on all cores, on the same JSONL file.

The peer is the least that a script can do: parse, encode on every core, write uint16. It is timed both with
a pool of processes, as build-nanogpt does it, and with tiktoken's own threads, and the faster one counts.
Every run is a new process, timed from start to exit, and all must write the same tokens.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from huggingface_hub import hf_hub_download

from samestep.data.workers import usable_cores

TARGET = 0.9

# Run with -c, so that the peer pays for no import of ours. It builds the encoding as get_encoding does,
# from the Hub's copies of the files that tiktoken pins.
PEER = """
import itertools, json, multiprocessing, sys
import numpy as np, tiktoken, tiktoken.load, tiktoken_ext.openai_public as public

how, cores, merges, vocab, source, out = sys.argv[1:]
ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(merges, vocab)
encoding = tiktoken.Encoding("ours", pat_str=public.r50k_pat_str, mergeable_ranks=ranks, special_tokens={})

def tokens(line):
    return np.array([50256, *encoding.encode_ordinary(json.loads(line)["text"])], np.uint16)

with open(source, "rb") as lines, open(out, "wb") as file:
    if how == "processes":
        with multiprocessing.get_context("fork").Pool(int(cores)) as pool:
            for ids in pool.imap(tokens, lines, chunksize=64):
                file.write(ids.tobytes())
    else:
        while texts := [json.loads(line)["text"] for line in itertools.islice(lines, 1024)]:
            for ids in encoding.encode_ordinary_batch(texts, num_threads=int(cores)):
                file.write(np.array([50256, *ids], np.uint16).tobytes())
"""


def measure(megabytes: float = 200, repeats: int = 3, sample: Path | None = None) -> dict[str, Any]:
    """Medians of alternating runs. The text is drawn from `sample`, a JSONL file, or from Python's manual."""
    cores = usable_cores()
    files = [hf_hub_download("openai-community/gpt2", name) for name in ("merges.txt", "vocab.json")]
    seconds: dict[str, list[float]] = {"samestep": [], "processes": [], "threads": []}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        source = folder / "corpus.jsonl"
        size = _write_corpus(source, megabytes, sample) / 1e6

        digests = set()
        for repeat in range(repeats):
            for name, times in seconds.items():
                out = folder / f"{name}-{repeat}"
                if name == "samestep":
                    command = ["-m", "samestep", "prepare", source, "--out", out, "--tokenizer", "gpt2"]
                else:
                    command = ["-c", PEER, name, cores, *files, source, out]
                environment = {
                    **os.environ,
                    "SAMESTEP_CACHE": str(folder / "cache"),
                    "TIKTOKEN_CACHE_DIR": "",
                }

                began = time.perf_counter()
                subprocess.run([sys.executable, *map(str, command)], check=True, env=environment)
                times.append(time.perf_counter() - began)
                digests.add(_digest(out))

    if len(digests) != 1:
        raise RuntimeError("samestep and tiktoken wrote different tokens")
    rates = {name: size / statistics.median(times) for name, times in seconds.items()}
    peer = max(rates["processes"], rates["threads"])
    return {
        "megabytes": size,
        "cores": cores,
        "seconds": seconds,
        "samestep_mb_per_s": rates["samestep"],
        "tiktoken_mb_per_s": peer,
        "ratio": rates["samestep"] / peer,
        "target": TARGET,
    }


def _write_corpus(path: Path, megabytes: float, sample: Path | None) -> int:
    from pydoc_data.topics import topics

    if sample:
        texts = [json.loads(line)["text"] for line in sample.read_bytes().splitlines()]
    else:
        texts = [
            text[start : start + 4000] for text in topics.values() for start in range(0, len(text), 4000)
        ]
    lines = [json.dumps({"text": text}).encode() + b"\n" for text in texts if text.strip()]

    draw, size = random.Random(0), 0
    with path.open("wb") as file:
        while size < megabytes * 1e6:
            size += file.write(draw.choice(lines))
    return size


def _digest(out: Path) -> str:
    digest = xxhash.xxh3_128()
    for ids in map(np.load, sorted(out.glob("*.npy"))) if out.is_dir() else [np.fromfile(out, np.uint16)]:
        digest.update(ids.tobytes())
    return digest.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sample", type=Path, help="a JSONL file of documents to draw the text from")
    args = parser.parse_args()
    print(json.dumps(measure(args.megabytes, args.repeats, args.sample), indent=2))


if __name__ == "__main__":
    main()
