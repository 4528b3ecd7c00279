"""Pipeline parallelism. Neighbouring ranks form a pipeline, and further ranks form copies of it."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from samestep.model.building import ModelBuilder
from samestep.model.inputs import Inputs
from samestep.model.language_model import LanguageModel, StepLoss, Want
from samestep.model.token_rows import trained_table
from samestep.optim.gradients import gradient_of
from samestep.optim.muon import Sharing
from samestep.optim.optimizer import Piece
from samestep.parallel.layout import Layout, owners
from samestep.parallel.micro_batching import MicroBatching
from samestep.parallel.stages import balance, describe, keep_stage

_SCHEDULES = {"1f1b": Schedule1F1B, "gpipe": ScheduleGPipe}


class Pipeline(Layout):
    def _place(self, builder: ModelBuilder) -> None:
        count, model = self.launch.stages, builder.model
        index = self.world.rank % count
        self._first, self._last = index == 0, index == count - 1
        self.has_head = self._last
        recipe = builder.spec.recipe
        self._config, self._kind = model.config, _SCHEDULES[recipe.parallel.pipeline_schedule]

        embedding, head = map(trained_table, (model.get_input_embeddings(), model.get_output_embeddings()))
        tied = embedding is head and head.requires_grad
        self._tied = head if tied and (self._first or self._last) else None

        stages = balance(builder.spec.meta_model, count, recipe.data.seq_len)
        self.description = describe(stages)
        keep_stage(model, stages, index)
        builder.materialize(model.parameters())
        builder.keep_residual_in_fp32()

        ranks = torch.arange(self.world.size).view(-1, count)  # [copies, stages]
        self._line = _own_group(ranks)
        self._copies = _own_group(ranks.T)
        self._ends = _own_group(ranks[:, [0, -1]])

        held = {builder.name_of(p): p for p in model.parameters() if p.requires_grad}
        counted = {name: tuple(p.shape) for name, p in held.items() if self._first or p is not self._tied}
        owner = owners(counted, self.data_size)
        self.pieces = [Piece(name, p, 0, owner.get(name) == self.data_rank) for name, p in held.items()]
        self.sharing, self.gradient_divisor = Sharing(self._copies), 1

        self._module = self._stage = _Stage(self._model, first=self._first, last=self._last)
        self.rebatch(self.batching)

    def rebatch(self, batching: MicroBatching) -> None:
        super().rebatch(batching)
        # Given the shapes, the schedule makes no trial pass, which would draw dropout masks.
        shape = batching.rows, batching.seq_len, self._config.hidden_size
        hidden = torch.empty(shape, device="meta", requires_grad=True)
        takes = torch.empty(1, dtype=torch.int64, device="meta") if self._first else hidden
        gives = torch.empty(1, device="meta", requires_grad=True) if self._last else hidden

        index, count = self.world.rank % self.launch.stages, self.launch.stages
        stage = PipelineStage(self._stage, index, count, self.world.device, takes, gives, group=self._line)
        self._schedule = self._kind(
            stage, batching.chunks, loss_fn=lambda loss, _: loss.sum(), scale_grads=False
        )

    def forward(self, batch: Inputs, loss: StepLoss) -> Tensor:
        """Only queues the micro-batch: the schedule interleaves the passes of several."""
        self._stage.queue.append((batch.to(self.world.device), loss))
        return torch.empty(0)

    def backward(self, loss: Tensor) -> None:
        if len(self._stage.queue) == self.batching.chunks:
            numbers = torch.arange(self.batching.chunks)
            inputs = [numbers] if self._first else []
            self._schedule.step(*inputs, number=numbers, target=numbers if self._last else None)
            self._stage.queue.clear()

    def reduce_gradients(self) -> bool:
        if self._tied is not None:
            dist.all_reduce(gradient_of(self._tied), group=self._ends)
        if self.data_size > 1:
            gradients = [gradient_of(piece.weight) for piece in self.pieces]
            for work in [dist.all_reduce(one, group=self._copies, async_op=True) for one in gradients]:
                work.wait()
        return True

    def _answer(self, batch: Inputs, want: Want) -> Tensor:
        rank, (rows, length) = self.world.rank, batch.input_ids.shape
        hidden = None
        if not self._first:
            hidden = torch.empty(rows, length, self._config.hidden_size, device=self.world.device)
            dist.recv(hidden, rank - 1, group=self._line)

        answer = self._model(batch, want if self._last else "hidden", hidden=hidden).float().contiguous()
        if not self._last:
            dist.send(answer, rank + 1, group=self._line)
            answer = answer.new_empty(rows, self._config.vocab_size if want == "next_logits" else length)
        dist.broadcast(answer, group=self._line, group_src=self.launch.stages - 1)
        return answer


class _Stage(nn.Module):
    """Every stage has the batches already, so the schedule passes on only hidden states and a number."""

    def __init__(self, model: LanguageModel, *, first: bool, last: bool) -> None:
        super().__init__()
        self.model, self.first, self.last = model, first, last
        self.queue: list[tuple[Inputs, StepLoss]] = []

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        (batch, loss), hidden = self.queue[int(number)], None if self.first else received
        if self.last:
            return self.model(batch, loss, hidden).reshape(1)
        # The schedule sends a gradient back even to a stage in which nothing trains.
        return self.model(batch, "hidden", hidden).float().requires_grad_()


def _own_group(ranks: Tensor) -> dist.ProcessGroup:
    """Make a group of each row of `ranks`, and return the one that this process is in."""
    return dist.new_subgroups_by_enumeration(ranks.tolist())[0]
