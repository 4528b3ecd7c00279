"""A GPT with nanoGPT's parameter names and arithmetic, which owes nothing to Transformers."""

import math
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class GPTConfig:
    block_size: int = 12
    vocab_size: int = 20
    n_layer: int = 2
    n_head: int = 4
    n_embd: int = 16


class GPT(nn.Module):
    def __init__(self, config, *, bias, gelu, tied=True):
        super().__init__()
        self.config, self.gelu, width = config, gelu, config.n_embd

        def linear(inputs, outputs):
            return nn.Linear(inputs * width, outputs * width, bias=bias)

        def block():
            return nn.ModuleDict(
                {
                    "ln_1": nn.LayerNorm(width, bias=bias),
                    "attn": nn.ModuleDict({"c_attn": linear(1, 3), "c_proj": linear(1, 1)}),
                    "ln_2": nn.LayerNorm(width, bias=bias),
                    "mlp": nn.ModuleDict({"c_fc": linear(1, 4), "c_proj": linear(4, 1)}),
                }
            )

        self.transformer = nn.ModuleDict(
            {
                "wte": nn.Embedding(config.vocab_size, width),
                "wpe": nn.Embedding(config.block_size, width),
                "h": nn.ModuleList(block() for _ in range(config.n_layer)),
                "ln_f": nn.LayerNorm(width, bias=bias),
            }
        )
        self.lm_head = nn.Linear(width, config.vocab_size, bias=False)
        if tied:
            self.lm_head.weight = self.transformer.wte.weight

        # Large enough that the two GELUs differ by far more than rounding, and no gain or bias is neutral.
        random = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5, generator=random)

    def forward(self, ids):
        length = ids.shape[1]
        future = torch.ones(length, length).triu(1).bool()
        x = self.transformer.wte(ids) + self.transformer.wpe.weight[:length]

        for block in self.transformer.h:
            qkv = block.attn.c_attn(block.ln_1(x)).unflatten(-1, (3, self.config.n_head, -1))
            q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each [batch, head, position, channel]
            scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future, -math.inf)
            x = x + block.attn.c_proj((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
            x = x + block.mlp.c_proj(nn.functional.gelu(block.mlp.c_fc(block.ln_2(x)), approximate=self.gelu))
        return self.lm_head(self.transformer.ln_f(x))
