"""How much of a model a device holds under each layout, for estimates of memory."""

from dataclasses import dataclass, field

from transformers import PreTrainedModel

from samestep.config import Recipe
from samestep.model.anatomy import blocks_of, count_parameters, count_trained
from samestep.parallel.launch import Launch
from samestep.parallel.micro_batching import MicroBatching
from samestep.parallel.stages import balance
from samestep.parallel.zero_config import buffer_sizes


@dataclass(frozen=True)
class Shares:
    """Bytes on the device for each parameter of the whole model, and what else it holds."""

    frozen: float
    weights: float  # of a trained parameter, its fp32 master included
    gradients: float
    moment: float  # for each of the optimizer's moments
    autocasts: bool = False  # weights and the residual stream are fp32, and each matmul casts its operands
    late_gradients: bool = False  # a step's only backward pass makes them, as it frees the activations

    # Bytes in all, at different times of a step.
    gathered: float = 0.0  # during both passes: the parts that are whole while they compute
    reducing: float = 0.0  # besides those, during a block's backward pass
    between: float = 0.0  # between the passes, when there are no activations

    # What the device computes. Only a pipeline's stages differ.
    blocks: slice = field(default_factory=lambda: slice(None))
    embeds: bool = True
    has_head: bool = True
    in_flight: int = 1  # micro-batches whose activations are kept at once
    messages: int = 0  # buffers that each hold a micro-batch's hidden states, or their gradient, in fp32


def block_size(model: PreTrainedModel) -> int:
    """The parameters of the largest block."""
    return max(map(count_parameters, blocks_of(model)[1] or [model]))


def device_shares(
    recipe: Recipe, launch: Launch, batching: MicroBatching, meta_model: PreTrainedModel, frozen: int
) -> list[Shares]:
    """One for each kind of device. `frozen` is a frozen weight's bytes, where the layout has a choice."""
    if launch.name == "fsdp":
        return [_fsdp_shares(launch, batching, meta_model, frozen)]
    if launch.name.startswith("zero"):
        return [_zero_shares(launch, meta_model)]
    if launch.name == "pipeline":
        return _stage_shares(recipe, launch, batching, meta_model, frozen)

    # After the first step DDP regroups its buckets, and holds the old ones until the new are whole.
    regrouping = 4 * count_trained(meta_model) if launch.processes > 1 else 0
    half, late = launch.precision != "fp32", launch.processes == 1 and batching.accumulation_steps == 1
    return [Shares(frozen, 4, 4, 4, autocasts=half, late_gradients=late, between=regrouping)]


def _fsdp_shares(launch: Launch, batching: MicroBatching, meta_model: PreTrainedModel, frozen: int) -> Shares:
    """What lies outside the blocks is one group, gathered first and reduced last."""
    width, part, blocks = launch.dtype.itemsize, 1 / launch.processes, blocks_of(meta_model)[1]
    block, outside = block_size(meta_model), count_parameters(meta_model) - count_parameters(blocks)
    trained_block = max(map(count_trained, blocks or [meta_model]))
    trained_outside = count_trained(meta_model) - count_trained(blocks)
    trained_head = count_trained(meta_model.get_output_embeddings())

    gathered = (outside + block) * width  # the block that is fetched ahead
    # The block itself, its gradients and the head's, and in fp32 the gradients of the block before.
    reducing = (block + trained_block + trained_head) * width + trained_block * 4
    last = trained_outside * width + max(outside * width + trained_block * 4, trained_outside * 4)
    return Shares(
        frozen * part,
        4 * part,
        4 * part,
        4 * part,
        late_gradients=batching.accumulation_steps == 1,
        gathered=gathered,
        reducing=reducing,
        between=last,
    )


def _zero_shares(launch: Launch, meta_model: PreTrainedModel) -> Shares:
    width, part, total = launch.dtype.itemsize, 1 / launch.processes, count_parameters(meta_model)
    kept, sizes = 0 if launch.offload else 4 * part, buffer_sizes(launch.deepspeed, block_size(meta_model))
    bucket = 2 * 4 * sizes["reduce_bucket_size"]  # one fills while another is reduced

    if launch.name == "zero3":
        live = min(max(sizes["stage3_max_live_parameters"], sizes["stage3_max_reuse_distance"]), total)
        largest = max(parameter.numel() for parameter in meta_model.parameters())
        computing = largest * (width + 4) + live * width + bucket
        updating = min(count_trained(meta_model) * kept, 4 * sizes["sub_group_size"])  # gradients, copied
        return Shares(width * part, width * part + kept, 4 * part, kept, gathered=max(computing, updating))

    outside = total - count_parameters(blocks_of(meta_model)[1])
    gradients = 4 + width * (width < 4) if launch.name == "zero1" else 4 * part + kept
    return Shares(width, width + kept, gradients, kept, gathered=outside * width + bucket)


def _stage_shares(
    recipe: Recipe, launch: Launch, batching: MicroBatching, meta_model: PreTrainedModel, frozen: int
) -> list[Shares]:
    blocks, total, shares = blocks_of(meta_model)[1], count_parameters(meta_model), []
    table = meta_model.get_input_embeddings().weight.numel()  # the head is as large

    for index, stage in enumerate(balance(meta_model, launch.stages, recipe.data.seq_len)):
        own, first, last = (
            slice(stage.blocks.start, stage.blocks.stop),
            index == 0,
            index == launch.stages - 1,
        )
        held = (count_parameters(blocks[own]) + table * (first or last)) / total
        in_flight = launch.stages - index if recipe.parallel.pipeline_schedule == "1f1b" else batching.chunks
        # Every chunk has a buffer for what each neighbour sends, and what went on waits for its gradient.
        messages = batching.chunks * (2 - first - last) + in_flight * (not last)
        shares.append(
            Shares(
                frozen=frozen * held,
                weights=4 * held,
                gradients=4 * held,
                moment=4 * held,
                autocasts=launch.precision != "fp32",
                blocks=own,
                embeds=first,
                has_head=last,
                in_flight=in_flight,
                messages=messages,
            )
        )
    return shares
