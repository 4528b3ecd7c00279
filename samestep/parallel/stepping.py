"""The update of every layout that leaves it to samestep: all but ZeRO."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from samestep.model.building import ModelBuilder
from samestep.model.inputs import Inputs
from samestep.optim.muon import MuonAdamW, Sharing, Span
from samestep.optim.optimizer import moments_of, set_rate, start_state
from samestep.parallel.layout import Layout, Outcome, Slice


class Stepping(Layout):
    """A subclass wraps the model as `_module`, and says by `_optimize` which tensors it holds."""

    _module: nn.Module
    _averages = True  # DDP and FSDP take the mean of the processes' gradients, but a step needs their sum

    def _optimize(
        self,
        builder: ModelBuilder,
        tensors: dict[str, Tensor],
        owned: Collection[str],
        sharing: Sharing,
        starts: dict[str, int] | None = None,
    ) -> None:
        self._tensors, self._owned = tensors, owned
        self._starts = starts or dict.fromkeys(tensors, 0)
        self._optimizer = self._build_optimizer(builder, tensors)
        if isinstance(self._optimizer, MuonAdamW):
            spans = {id(t): [Span(name, self._starts[name], 0, t.numel())] for name, t in tensors.items()}
            self._optimizer.spans_of = lambda tensor: spans[id(tensor)]
            self._optimizer.sharing = sharing
        self.loaded(0)

    def backward(self, batches: Sequence[Inputs], weight: float) -> None:
        scale = weight * self._scale()
        batch = batches[0].to(self.world.device)

        if not (accelerator := self.world.accelerator):
            loss, sums = self._module(batch, "loss", scale)
            loss.backward()
        else:
            accelerator.gradient_accumulation_steps = self.batching.accumulation_steps
            with accelerator.accumulate(self._module):
                loss, sums = self._module(batch, "loss", scale)
                accelerator.backward(loss * self.batching.accumulation_steps)  # it divides by their number
        self._sums += sums

    def update(self, rate_factor: float) -> Outcome:
        self._finish_gradients()
        gradients = {name: gradient_of(tensor) for name, tensor in self._tensors.items()}
        counted = [gradients[name] for name in self._owned if gradients[name].numel()]
        norms = torch.stack(torch._foreach_norm(counted)) if counted else self._sums.new_zeros(1)

        # The mean is undone only here, in fp32, so that fp16 overflows where it does on one process.
        unit = self._scale() / (self.data_size if self._averages else 1)
        loss, aux_loss, squares = self._step_totals((norms / unit).square().sum())
        norm = math.sqrt(squares)
        applied = math.isfinite(norm) and math.isfinite(loss)

        if applied and gradients:
            clip = self._recipe.optim.clip
            shrink = (min(clip / (norm + 1e-6), 1.0) if clip else 1.0) / unit
            if shrink != 1:
                torch._foreach_mul_(list(gradients.values()), shrink)
            set_rate(self._optimizer, rate_factor)
            self._optimizer.step()

        self._clear_gradients()
        if self.loss_scale:
            self.loss_scale = self.loss_scale.after(overflow=not applied)
        return Outcome(loss, aux_loss, norm, applied)

    def _clear_gradients(self) -> None:
        for tensor in self._tensors.values():
            tensor.grad = None

    def _finish_gradients(self) -> None:
        """Leave the step's whole gradient in the `grad` of the optimizer's tensors."""

    def slices(self) -> list[Slice]:
        slices = []
        for name, tensor in self._tensors.items():
            state = {"weight": tensor.detach(), **moments_of(self._optimizer, tensor)}
            flat = {key: value.view(-1) for key, value in state.items()}
            slices.append(Slice(name, self._starts[name], flat, name in self._owned))
        return slices

    def loaded(self, updates: int) -> None:
        for group in self._optimizer.param_groups:
            for tensor in group["params"]:
                start_state(self._optimizer, tensor, group, updates)


def gradient_of(tensor: Tensor) -> Tensor:
    """Zeros for a parameter that the step did not use, as ZeRO's flat buffers would hold."""
    if tensor.grad is None:
        tensor.grad = torch.zeros_like(tensor)
    return tensor.grad
