"""Seeds that depend on what is being drawn, never on what was drawn before."""

import hashlib

import torch


def seed_for(*parts: object) -> int:
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:7], "little")


def seed_torch(seed: int, device: torch.device) -> None:
    """Only the generators in use: `torch.manual_seed` would visit every kind of device."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
