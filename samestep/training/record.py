"""Taking a run folder, and keeping its `run.json`. For the main process."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any

from filelock import FileLock, Timeout

from samestep import __version__
from samestep.checkpoint.reading import INDEX, checkpoint_folders
from samestep.checkpoint.run_folder import FORMAT_VERSION, RunFolder
from samestep.errors import InputError
from samestep.files import write_json
from samestep.model.anatomy import count_parameters
from samestep.parallel.micro_batching import MicroBatching
from samestep.training.job import Job

_LIBRARIES = ("torch", "transformers", "accelerate", "deepspeed", "peft")


@contextmanager
def holding(run: RunFolder) -> Iterator[None]:
    """No other job can use the folder meanwhile. The lock ends with this process, however that ends."""
    run.path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(run.path / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"run_dir: another job is running in {run.path}. Stop it, or choose a new run_dir."
        ) from None
    try:
        yield
    finally:
        lock.release()


def earlier_record(run: RunFolder) -> dict[str, Any] | None:
    """None for a new run. Refuses a folder in which a run would overwrite another program's work."""
    if run.record_file.exists():
        return run.record()
    if any((folder / INDEX).exists() for folder in checkpoint_folders(run.checkpoints).values()):
        return None  # checkpoints that were copied here alone say all that is needed
    for path in (run.model, run.metrics_file, run.samples_file, run.checkpoints, run.plot):
        if path.is_file() or any(path.glob("*")):
            raise InputError(f"run_dir: {run.path} holds {path.name} but no run.json. Choose a new run_dir.")
    return None


def new_record(
    job: Job, batching: MicroBatching, identity: dict[str, Any], run_id: str | None
) -> dict[str, Any]:
    launch = job.launch
    return {
        "format_version": FORMAT_VERSION,
        "run_id": run_id or uuid.uuid4().hex[:16],
        "status": "running",
        "layout": launch.name,
        "processes": launch.processes,
        "device": launch.device_type,
        "precision": launch.precision,
        "compiled": job.compiled,
        "fallbacks": dict(job.fallbacks),
        "micro_batch_size": batching.rows,
        "steps": job.steps,
        "parameters": count_parameters(job.spec.meta_model),
        "recipe": job.recipe.model_dump(mode="json"),
        "data_fingerprint": job.corpus.fingerprint,
        "validation_fingerprint": job.evaluator.validation_fingerprint,
        "data_notes": list(job.corpus.notes),
        "identity": identity,
        "versions": {"samestep": __version__} | dict(_versions()),
    }


def set_status(run: RunFolder, record: dict[str, Any], status: str, **more: Any) -> None:
    write_json(run.record_file, record | {"status": status, **more})


def _versions() -> Iterator[tuple[str, str]]:
    for name in _LIBRARIES:
        try:
            yield name, metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
