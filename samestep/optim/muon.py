"""Muon for the blocks' matrices and AdamW for the rest, as one optimizer that works on shards too."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.config.training import Muon
from samestep.optim.orthogonal import Form

BATCH_NUMEL = 1 << 27  # of the weights orthogonalised together, which bounds the memory that takes


@dataclass(frozen=True)
class Span:
    """The part of a weight that this process holds, perhaps none."""

    name: str
    start: int  # in the flattened weight
    offset: int  # in the flattened tensor that the optimizer was given
    length: int


@dataclass(frozen=True)
class Sharing:
    """The processes that hold the same weights, each either whole or as a shard."""

    group: dist.ProcessGroup | None = None  # None for a process that is alone
    sharded: bool = False


class MuonAdamW(torch.optim.AdamW):
    """Parameter groups marked `muon` take Muon's step. `spans_of` says which weights a tensor holds."""

    spans_of: Callable[[Tensor], list[Span]]
    sharing = Sharing()

    def __init__(
        self,
        groups: list[dict[str, Any]],
        settings: Muon,
        forms: Mapping[str, Form],
        dtype: torch.dtype,
        **adam: Any,
    ) -> None:
        super().__init__(groups, **adam)
        self._settings = settings
        self._forms = forms
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["muon"]]
        try:
            super().step()
        finally:
            self.param_groups = groups

        for group in groups:
            if group["muon"] and group["params"]:
                self._muon_step(group)

    def _muon_step(self, group: dict[str, Any]) -> None:
        tensors, beta, lr = group["params"], self._settings.momentum, group["lr"]
        gradients = [tensor.grad for tensor in tensors]
        momenta = [self.state[tensor]["momentum"] for tensor in tensors]
        torch._foreach_lerp_(momenta, gradients, 1 - beta)
        torch._foreach_lerp_(gradients, momenta, beta)  # Nesterov's look ahead; the gradients are spent
        if group["weight_decay"]:
            torch._foreach_mul_(tensors, 1 - lr * group["weight_decay"])

        for form, batch in self._batches(tensors):
            updates = tensors[0].new_zeros(len(batch), form.numel)
            for update, (tensor, span) in zip(updates, batch, strict=True):
                update.narrow(0, span.start, span.length).copy_(_held(tensor.grad, span))

            updates = self._orthogonalised(form, updates)
            for update, (tensor, span) in zip(updates, batch, strict=True):
                _held(tensor, span).sub_(update.narrow(0, span.start, span.length), alpha=lr)

    def _batches(self, tensors: list[Tensor]) -> Iterator[tuple[Form, list[tuple[Any, Span]]]]:
        """Weights of one form, in the same order on every process."""
        alike: dict[Form, list[tuple[Tensor, Span]]] = {}
        for tensor in tensors:
            for span in self.spans_of(tensor):
                alike.setdefault(self._forms[span.name], []).append((tensor, span))

        workers = self.sharing.group.size() if self.sharing.group else 1
        for form, weights in alike.items():
            size = max(BATCH_NUMEL // form.numel // workers, 1) * workers
            for first in range(0, len(weights), size):
                yield form, weights[first : first + size]

    def _orthogonalised(self, form: Form, updates: Tensor) -> Tensor:
        group, iterations = self.sharing.group, self._settings.iterations
        if group is None or group.size() == 1:
            return form.orthogonalised(updates, iterations, self._dtype)

        # Adding zeros is exact, so these sums only move numbers between the processes.
        if self.sharing.sharded:
            dist.all_reduce(updates, group=group)
        mine, results = slice(group.rank(), None, group.size()), torch.zeros_like(updates)
        if len(updates[mine]):
            results[mine] = form.orthogonalised(updates[mine].contiguous(), iterations, self._dtype)
        dist.all_reduce(results, group=group)
        return results


def _held(tensor: Tensor, span: Span) -> Tensor:
    return tensor.view(-1).narrow(0, span.offset, span.length)
