"""What `accelerate launch` was told, beyond what it passes on in the environment."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import yaml

_GRACE_ALONE, _GRACE_TOGETHER = 5.0, 30.0


@dataclass(frozen=True)
class Launcher:
    """The process that started this one."""

    pid: int
    config: dict[str, Any] = field(default_factory=dict)  # its config file, under its flags

    @property
    def is_gone(self) -> bool:
        return os.getppid() != self.pid

    @property
    def grace_seconds(self) -> float:
        """How long it waits after a signal before it kills the processes."""
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return _GRACE_ALONE

        from torch.distributed.launcher.api import LaunchConfig

        if "shutdown_timeout" not in LaunchConfig.__dataclass_fields__:  # torch 2.11
            return _GRACE_TOGETHER
        return float(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", _GRACE_TOGETHER))


def find_launcher() -> Launcher | None:
    try:
        words = psutil.Process(os.getppid()).cmdline()
    except psutil.Error:
        words = []

    program = " ".join(Path(word).name for word in words[:4])
    if "accelerate" in program and "launch" in program:
        return Launcher(os.getppid(), _config(words))
    under_torchrun = "torchrun" in program or "torch.distributed" in program
    return Launcher(os.getppid()) if under_torchrun else None


def _config(words: list[str]) -> dict[str, Any]:
    from accelerate.commands.config.config_args import default_config_file

    config: dict[str, Any] = {}
    with suppress(OSError, yaml.YAMLError):  # a config read from a pipe is gone by now
        path = Path(_flag(words, "config_file") or default_config_file)
        config = dict(yaml.safe_load(path.read_bytes()) or {}) if path.is_file() else {}
    return config | {key: value for key in ("num_processes", "gpu_ids") if (value := _flag(words, key))}


def _flag(words: list[str], name: str) -> str | None:
    for word, following in zip(words, [*words[1:], ""], strict=True):
        flag, equals, value = word.partition("=")
        if flag in (f"--{name}", f"--{name.replace('_', '-')}"):
            return value if equals else following
    return None


def environment_flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes")
