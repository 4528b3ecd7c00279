"""How much arithmetic a step takes, and how much a GPU can do."""

import torch
from transformers import PreTrainedModel

from samestep.model.anatomy import LINEAR, aux_loss_weight, blocks_of

# Dense half-precision TFLOPS from the makers' data sheets. The first name that matches counts.
_PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "RTX 4090": 165,
    "V100": 125,
    "Tesla T4": 65,
}
_WITHOUT_ATTENTION = ("conv", "linear_attention", "mamba", "mlp", "moe")  # of a hybrid's layer types


def flops_per_token(meta_model: PreTrainedModel, seq_len: int) -> int:
    """Forward and backward, counted as in the PaLM paper. A frozen matrix needs no gradient of its own."""
    weights = [layer.weight for layer in meta_model.modules() if isinstance(layer, LINEAR)]
    matmuls = sum(weight.numel() * (6 if weight.requires_grad else 4) for weight in weights)
    width = meta_model.get_input_embeddings().embedding_dim
    kinds = getattr(meta_model.config.get_text_config(), "layer_types", None) or []
    attending = len(blocks_of(meta_model)[1]) - sum(kind in _WITHOUT_ATTENTION for kind in kinds)
    return matmuls + 12 * attending * width * seq_len


def peak_tokens_per_s(
    meta_model: PreTrainedModel, seq_len: int, device: torch.device, dtype: torch.dtype
) -> float | None:
    """What one device would reach at an MFU of 1; None where that is not known."""
    if device.type != "cuda" or dtype == torch.float32 or aux_loss_weight(meta_model.config):
        return None
    name = torch.cuda.get_device_name(device)
    peak = next((tflops for model, tflops in _PEAK_TFLOPS.items() if model in name), None)
    return peak and peak * 1e12 / flops_per_token(meta_model, seq_len)
