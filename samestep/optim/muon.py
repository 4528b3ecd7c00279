"""Muon for the blocks' matrices and AdamW for the rest, as one optimizer that works on shards too."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.config.training import Muon
from samestep.optim.orthogonal import Form

BATCH_NUMEL = 1 << 25  # of the weights that a process orthogonalises together, or one weight if that is more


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

    @property
    def size(self) -> int:
        return self.group.size() if self.group else 1

    @property
    def rank(self) -> int:
        return self.group.rank() if self.group else 0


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
            self._update(form, batch, lr)

    def _update(self, form: Form, batch: list[tuple[Any, Span]], lr: float) -> None:
        """The processes take the weights in turn. Each holds whole only its own, and one in passing."""
        sharing, like = self.sharing, batch[0][0]
        mine = like.new_zeros(len(batch[sharing.rank :: sharing.size]), form.numel)
        passing = like.new_empty(form.numel if sharing.size > 1 else 0)

        for index, (tensor, span) in enumerate(batch):
            turn, worker = divmod(index, sharing.size)
            if worker == sharing.rank or sharing.sharded:
                whole = mine[turn] if worker == sharing.rank else passing.zero_()
                whole.narrow(0, span.start, span.length).copy_(_held(tensor.grad, span))
                if sharing.sharded:  # adding zeros is exact, so this sum only moves numbers
                    dist.reduce(whole, group=sharing.group, group_dst=worker)

        if len(mine):
            mine = form.orthogonalised(mine, self._settings.iterations, self._dtype).contiguous()

        for index, (tensor, span) in enumerate(batch):
            turn, worker = divmod(index, sharing.size)
            whole = mine[turn] if worker == sharing.rank else passing
            if sharing.size > 1:
                dist.broadcast(whole, group=sharing.group, group_src=worker)
            _held(tensor, span).sub_(whole.narrow(0, span.start, span.length), alpha=lr)

    def _batches(self, tensors: list[Tensor]) -> Iterator[tuple[Form, list[tuple[Any, Span]]]]:
        """Weights of one form, in the same order on every process."""
        alike: dict[Form, list[tuple[Tensor, Span]]] = {}
        for tensor in tensors:
            for span in self.spans_of(tensor):
                alike.setdefault(self._forms[span.name], []).append((tensor, span))

        for form, weights in alike.items():
            size = _together(form.numel) * self.sharing.size
            for first in range(0, len(weights), size):
                yield form, weights[first : first + size]


def scratch_bytes(sizes: list[int]) -> int:
    """About what a step takes in passing, for weights of these sizes: a batch, and three copies of it."""
    batches = (size * min(count, _together(size)) for size, count in Counter(sizes).items())
    return 4 * 4 * max(batches, default=0)


def _together(numel: int) -> int:
    """How many weights of this size a process orthogonalises at once."""
    return max(BATCH_NUMEL // numel, 1)


def _held(tensor: Tensor, span: Span) -> Tensor:
    return tensor.view(-1).narrow(0, span.offset, span.length)
