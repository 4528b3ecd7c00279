"""Cutting a stock model into pipeline stages."""

from dataclasses import dataclass

from torch import Tensor, nn
from transformers import PreTrainedModel

from samestep.errors import InputError
from samestep.model.anatomy import blocks_of, count_parameters
from samestep.model.torch_internals import drop_child


@dataclass(frozen=True)
class Family:
    """The modules of an architecture's backbone that belong to the first stage, or to the last."""

    before: tuple[str, ...]
    after: tuple[str, ...]
    added: tuple[str, ...] = ()  # before the blocks too, but added to the hidden states


FAMILIES = {
    "gpt2": Family(before=("wte", "drop"), after=("ln_f",), added=("wpe",)),
    "gpt_neox": Family(before=("embed_in", "emb_dropout"), after=("final_layer_norm",)),
    "lfm2": Family(before=("embed_tokens",), after=("embedding_norm",)),
    "llama": Family(before=("embed_tokens",), after=("norm",)),
}


@dataclass(frozen=True)
class Stage:
    blocks: range
    share: float  # of the arithmetic


def balance(meta_model: PreTrainedModel, count: int, seq_len: int) -> list[Stage]:
    """Give the last stage as many fewer blocks as its head costs, and the others equal numbers."""
    config, blocks = meta_model.config, blocks_of(meta_model)[1]
    if config.model_type not in FAMILIES:
        raise InputError(
            f"parallel.pipeline_stages: pipelines are for {', '.join(FAMILIES)}, not {config.model_type}. "
            "Use ZeRO-3 or FSDP."
        )
    if count > len(blocks):
        raise InputError(f"parallel.pipeline_stages: {count} is more than the model's {len(blocks)} blocks.")

    # Multiplications for each token. An embedding is only looked up.
    block_cost = count_parameters(blocks[0]) + seq_len * config.hidden_size
    head_cost = meta_model.get_output_embeddings().weight.numel()

    sizes, costs = [1] * count, [block_cost] * (count - 1) + [block_cost + head_cost]
    for _ in range(len(blocks) - count):
        lightest = costs.index(min(costs))
        sizes[lightest] += 1
        costs[lightest] += block_cost
    return [Stage(range(sum(sizes[:i]), sum(sizes[: i + 1])), costs[i] / sum(costs)) for i in range(count)]


def describe(stages: list[Stage]) -> str:
    def line(index: int, stage: Stage) -> str:
        extra = "embeddings, " if index == 0 else "head, " if stage is stages[-1] else ""
        blocks = f"blocks {stage.blocks[0]} to {stage.blocks[-1]}"
        return f"stage {index}: {extra}{blocks}, {stage.share:.0%} of the work"

    return "\n".join(line(index, stage) for index, stage in enumerate(stages))


def keep_stage(model: PreTrainedModel, stages: list[Stage], index: int) -> None:
    """Remove all that other stages compute. The stock forward pass then takes and gives hidden states."""
    family, backbone, blocks = FAMILIES[model.config.model_type], model.base_model, blocks_of(model)[1]
    for number in range(len(blocks)):
        if number not in stages[index].blocks:
            drop_child(blocks, number)

    if index > 0:
        for name in family.before:
            setattr(backbone, name, nn.Identity())
        for name in family.added:
            setattr(backbone, name, _Nothing())
    if index < len(stages) - 1:
        for name in family.after:
            setattr(backbone, name, nn.Identity())
        model.set_output_embeddings(nn.Identity())


class _Nothing(nn.Module):
    def forward(self, position_ids: Tensor) -> Tensor:
        return position_ids.new_zeros(())
