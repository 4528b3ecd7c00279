"""The rate of a run whose shards lie in a bucket that answers 50 ms late, beside that of a local copy."""

import os
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

from benchmarks.harness import Row, Run, alternate, samestep
from benchmarks.step import SMALL

DELAY_SECONDS = 0.05
# Small shards, since moto reads a whole object to serve a range of it.
_SHARDS, _SHARD_TOKENS = 64, 1 << 19
# Each run starts with an empty cache, and is too short to fill it, so every step asks the bucket for rows.
_SHAPE = replace(SMALL, steps=12)


def measure(repeats: int) -> list[Row]:
    import numpy as np

    from tests.buckets import new_bucket, serving

    with tempfile.TemporaryDirectory() as scratch, serving() as port, new_bucket(port) as bucket:
        for number in range(_SHARDS):
            ids = np.random.default_rng(number).integers(50257, size=_SHARD_TOKENS, dtype=np.uint16)
            np.save(Path(scratch, f"train_{number:06d}.npy"), ids)
        places = {"local": scratch, "bucket": bucket.upload(scratch, "shards")}
        bucket.proxy.delay = DELAY_SECONDS
        threads = str(max(1, (os.cpu_count() or 1) - 1))  # a real bucket takes none of the run's cores

        def run(place: str, out: Path) -> Run:
            with mock.patch.dict(
                os.environ, SAMESTEP_CACHE=str(out.with_name("cache")), OMP_NUM_THREADS=threads
            ):
                return samestep(_SHAPE.recipe(Path()), out, {"data.train": place, "train.compile": False})

        contenders = {name: {"eager": lambda out, at=at: run(at, out)} for name, at in places.items()}
        results = alternate(contenders, repeats, _mean_seconds)

    if len({run.facts["loss"] for _, runs in results.values() for run in runs}) > 1:
        raise RuntimeError("the bucket's rows gave another loss than the local ones")
    local, remote = (
        _SHAPE.tokens / statistics.median(map(_mean_seconds, runs)) for _, runs in results.values()
    )
    work = f"{_SHAPE.label}, from S3 with {DELAY_SECONDS * 1000:.0f} ms added to each request"
    return [
        Row(
            work,
            f"local shards: {local:,.0f} tokens/s",
            f"{remote:,.0f} tokens/s",
            f"{remote / local:.2f}x",
            "0.95x",
        )
    ]


def _mean_seconds(run: Run) -> float:
    """Of the steps after the first. A median would hide a stall."""
    return statistics.mean(run.step_seconds[1:])
