"""How much of a model the fullest device holds under each layout, for estimates of memory."""

from dataclasses import dataclass

from transformers import PreTrainedModel

from samestep.config import Recipe
from samestep.model.anatomy import blocks_of, count_parameters, count_trained
from samestep.parallel.launch import Launch
from samestep.parallel.split import Split
from samestep.parallel.stages import balance
from samestep.parallel.zero_config import buffer_sizes


@dataclass(frozen=True)
class Shares:
    """Bytes on the device for each parameter of the whole model, and the share of its activations."""

    frozen: float
    weights: float  # of a trained parameter, its fp32 master included
    gradients: float
    moment: float  # for each of the optimizer's moments
    gathered: float = 0.0  # bytes in all, for the parts that are whole while they compute
    activations: float = 1.0
    casts_weights: bool = False  # autocast keeps a half-precision copy of each matrix for the backward pass


def block_size(model: PreTrainedModel) -> int:
    """The parameters of the largest block."""
    return max(map(count_parameters, blocks_of(model)[1] or [model]))


def device_shares(
    recipe: Recipe, launch: Launch, split: Split, outline: PreTrainedModel, frozen: int
) -> Shares:
    """`frozen` is the bytes in which a frozen weight is held, where the layout leaves a choice."""
    width, part = launch.dtype.itemsize, 1 / launch.processes
    half, blocks = width < 4, blocks_of(outline)[1]
    in_blocks, total = count_parameters(blocks), count_parameters(outline)
    outside, block = total - in_blocks, block_size(outline)

    if launch.name == "fsdp":
        gathered = (outside + 2 * block) * (2 * width + 4)  # weights, gradients, and these again in fp32
        return Shares(frozen * part, 4 * part, 4 * part, 4 * part, gathered)

    if launch.name.startswith("zero"):
        kept, sizes = 0 if launch.offload else 4 * part, buffer_sizes(launch.deepspeed, block)
        bucket = 2 * 4 * sizes["reduce_bucket_size"]  # one fills while another is reduced
        if launch.name == "zero3":
            live = min(max(sizes["stage3_max_live_parameters"], sizes["stage3_max_reuse_distance"]), total)
            largest = max(parameter.numel() for parameter in outline.parameters())
            computing = largest * (width + 4) + live * width + bucket
            updating = min(count_trained(outline) * kept, 4 * sizes["sub_group_size"])  # gradients, copied
            return Shares(width * part, width * part + kept, 4 * part, kept, max(computing, updating))
        gradients = 4 + width * half if launch.name == "zero1" else 4 * part + kept
        return Shares(width, width + kept, gradients, kept, outside * width + bucket)

    if launch.name == "pipeline":
        stages = balance(outline, launch.stages, recipe.data.seq_len)
        most = max(len(stage.blocks) for stage in stages) / len(blocks)
        held = (most * in_blocks + outline.get_input_embeddings().weight.numel()) / total
        in_flight = launch.stages if recipe.parallel.pipeline_schedule == "1f1b" else split.chunks
        return Shares(frozen * held, 4 * held, 4 * held, 4 * held, 0.0, most * in_flight, half)

    return Shares(frozen, 4, 4, 4, casts_weights=half)
