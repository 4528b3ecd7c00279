"""Tiny models that Transformers builds and saves by itself."""

import torch
from torch.overrides import TorchFunctionMode
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

# Each architecture takes the keys that it knows. With twelve experts, their names sort unlike their numbers.
SIZES = {
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 12,
    "num_experts": 12,
    "n_routed_experts": 12,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 96,
}
# A dense block, then two of twelve experts, which are chosen from two of three groups.
DEEPSEEK = {
    **{"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 16, "initializer_range": 0.2},
    **{
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
    },
    **{"n_routed_experts": 12, "num_experts_per_tok": 2, "n_group": 3, "topk_group": 2},
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
}


def stock_model(arch, **keys):
    kind = CONFIG_MAPPING[arch]
    known = {*kind().to_dict(), *kind.attribute_map}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(
            kind(**{k: v for k, v in SIZES.items() if k in known} | keys)
        )
        for name, buffer in model.named_buffers():
            if name in model.state_dict():
                buffer.normal_()
    return model.eval()


def saved_model(folder, arch, **keys):
    model = stock_model(arch, **keys)
    model.save_pretrained(folder)
    return model


class ChosenExperts(TorchFunctionMode):
    """The tokens that each expert gets in each `topk` over that many scores, in the order of the calls."""

    def __init__(self, experts):
        super().__init__()
        self.experts, self.counts = experts, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (torch.topk, torch.Tensor.topk) and args[0].shape[-1] == self.experts:
            self.counts.append(result.indices.flatten().bincount(minlength=self.experts))
        return result
