"""A new architecture, with gated convolutions in place of attention.

python examples/architecture.py [KEY=VALUE ...]
"""

import sys

from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

import samestep


class GatedConvConfig(PreTrainedConfig):
    model_type = "gated_conv"
    vocab_size: int = 257  # samestep sets it from the tokenizer
    hidden_size: int = 128
    num_hidden_layers: int = 4
    kernel_size: int = 4


class Block(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.conv = nn.Conv1d(width, 2 * width, kernel, padding=kernel - 1)
        self.out_proj = nn.Linear(width, width)

    def forward(self, states: Tensor) -> Tensor:
        mixed = self.conv(self.norm(states).mT).mT[:, : states.shape[1]]  # no token sees a later one
        return states + self.out_proj(nn.functional.glu(mixed))


class GatedConvForCausalLM(PreTrainedModel):
    config_class = GatedConvConfig

    def __init__(self, config: GatedConvConfig) -> None:
        super().__init__(config)
        width, depth = config.hidden_size, config.num_hidden_layers
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.layers = nn.Sequential(*(Block(width, config.kernel_size) for _ in range(depth)))
        self.norm = nn.RMSNorm(width)
        self.lm_head = nn.Linear(width, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids: Tensor) -> CausalLMOutput:
        return CausalLMOutput(logits=self.lm_head(self.norm(self.layers(self.embed_tokens(input_ids)))))


AutoConfig.register("gated_conv", GatedConvConfig)
AutoModelForCausalLM.register(GatedConvConfig, GatedConvForCausalLM)

if __name__ == "__main__":
    own = ["run_dir=runs/gated-conv", "model=null", "model.arch=gated_conv"]
    samestep.train("quickstart", [*own, *sys.argv[1:]])
