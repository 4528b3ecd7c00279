"""Pipeline parallelism. Neighbouring ranks form a pipeline, and further ranks form copies of it."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.pipelining.schedules import PipelineScheduleSingle

from samestep.model.building import ModelBuilder
from samestep.model.inputs import Inputs
from samestep.model.language_model import LanguageModel, Want
from samestep.optim.muon import Sharing
from samestep.parallel.layout import owners
from samestep.parallel.stages import balance, describe, keep_stage
from samestep.parallel.stepping import Stepping, gradient_of

_SCHEDULES = {"1f1b": Schedule1F1B, "gpipe": ScheduleGPipe}


class Pipeline(Stepping):
    _averages = False

    def _build(self, builder: ModelBuilder) -> None:
        count, model = self.launch.stages, builder.model
        index = self.world.rank % count
        self._first, self._last = index == 0, index == count - 1
        self._config = model.config

        embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        tied = embedding is head and head.requires_grad
        self._tied = head if tied and (self._first or self._last) else None

        stages = balance(builder.spec.meta_model, count, self._recipe.data.seq_len)
        self.description = describe(stages)
        keep_stage(model, stages, index)
        builder.materialize(model.parameters())
        builder.keep_residual_in_fp32()

        ranks = torch.arange(self.world.size).view(-1, count)  # [copies, stages]
        self._line = _own_group(ranks)
        self._copies = _own_group(ranks.T)
        self._ends = _own_group(ranks[:, [0, -1]])

        tensors: dict[str, Tensor] = {builder.name_of(p): p for p in model.parameters() if p.requires_grad}
        counted = {name: tuple(t.shape) for name, t in tensors.items() if self._first or t is not self._tied}
        owned = [name for name, owner in owners(counted, self.data_size).items() if owner == self.data_rank]
        self._optimize(builder, tensors, dict.fromkeys(owned), Sharing(self._copies))
        self._schedule = self._make_schedule(index)

    def _make_schedule(self, index: int) -> PipelineScheduleSingle:
        self._stage = _Stage(self._language_model, self._sums, first=self._first, last=self._last)

        # Given the shapes, the schedule makes no trial pass, which would draw dropout masks.
        shape = self.batching.rows, self._recipe.data.seq_len, self._config.hidden_size
        hidden = torch.empty(shape, device="meta", requires_grad=True)
        takes = torch.empty(1, dtype=torch.int64, device="meta") if self._first else hidden
        gives = torch.empty(1, device="meta", requires_grad=True) if self._last else hidden

        stage = PipelineStage(
            self._stage, index, self.launch.stages, self.world.device, takes, gives, group=self._line
        )
        kind = _SCHEDULES[self._recipe.parallel.pipeline_schedule]
        return kind(stage, self.batching.chunks, loss_fn=lambda loss, _: loss.sum(), scale_grads=False)

    def backward(self, batches: Sequence[Inputs], weight: float) -> None:
        self._stage.batches = [batch.to(self.world.device) for batch in batches]
        self._stage.scale = weight * self._scale()

        numbers = torch.arange(len(batches))
        inputs = [numbers] if self._first else []
        self._schedule.step(*inputs, number=numbers, target=numbers if self._last else None)

    def _finish_gradients(self) -> None:
        if self._tied is not None:
            dist.all_reduce(gradient_of(self._tied), group=self._ends)
        if self.data_size > 1:
            gradients = [gradient_of(tensor) for tensor in self._tensors.values()]
            for work in [
                dist.all_reduce(gradient, group=self._copies, async_op=True) for gradient in gradients
            ]:
                work.wait()

    def _answer(self, batch: Inputs, want: Want) -> Tensor:
        rank, (rows, length) = self.world.rank, batch.input_ids.shape
        hidden = None
        if not self._first:
            hidden = self._sums.new_empty(rows, length, self._config.hidden_size)
            dist.recv(hidden, rank - 1, group=self._line)

        answer = (
            self._language_model(batch, want if self._last else "hidden", hidden=hidden).float().contiguous()
        )
        if not self._last:
            dist.send(answer, rank + 1, group=self._line)
            answer = answer.new_empty(rows, self._config.vocab_size if want == "next_logits" else length)
        dist.broadcast(answer, group=self._line, group_src=self.launch.stages - 1)
        return answer


class _Stage(nn.Module):
    """Every stage has the batches already, so the schedule passes on only hidden states and a number."""

    def __init__(self, language_model: LanguageModel, sums: Tensor, *, first: bool, last: bool) -> None:
        super().__init__()
        self.language_model, self.sums, self.first, self.last = language_model, sums, first, last
        self.batches: list[Inputs] = []
        self.scale = 1.0

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        batch, hidden = self.batches[int(number)], None if self.first else received
        if not self.last:
            # The schedule sends a gradient back even to a stage in which nothing trains.
            return self.language_model(batch, "hidden", hidden=hidden).float().requires_grad_()

        loss, sums = self.language_model(batch, "loss", self.scale, hidden)
        self.sums += sums
        return loss.reshape(1)


def _own_group(ranks: Tensor) -> dist.ProcessGroup:
    """Make a group of each row of `ranks`, and return the one that this process is in."""
    return dist.new_subgroups_by_enumeration(ranks.tolist())[0]
