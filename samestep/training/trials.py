"""Each fast path beside its plain form, on random numbers and with no other process.

A trial has the shapes of the run's micro-batch, so that it tries the very kernels that will train, and the
compiler's work is used again. It holds one block, or one chunk of logits.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from samestep.console import warn
from samestep.model.anatomy import blocks_of
from samestep.model.building import Compute, FastPath, ModelBuilder
from samestep.model.compiling import compile_head_step
from samestep.model.configuration import without_dropout
from samestep.model.device_memory import is_out_of_memory
from samestep.model.head import LEAST_CHUNK_TOKENS, Head, Step, chunk_tokens, eager_step
from samestep.model.inputs import Inputs
from samestep.model.language_model import StepLoss
from samestep.model.spec import ModelSpec
from samestep.model.transform import PLAIN
from samestep.optim.adamw import adamw
from samestep.parallel.launch import Launch

# Of a tensor's norm. In half precision, rounding moves a Llama's by about 1%. On a GPU, fp32 means TF32.
TOLERANCES = {"exact": 1e-3, "tf32": 1e-2, "half": 5e-2}
# Where rounding flips a router or a ReLU, more may move: this many times what a nudge of the input does.
_NOISE_MARGIN = 3
_HEAD_WIDTH = 64
_GRAPH_CALLS = 3  # a CUDA graph is warmed up, then recorded, then replayed

Results = dict[str, Tensor]


@dataclass(frozen=True)
class Trial:
    spec: ModelSpec
    launch: Launch
    beneath: list[FastPath]  # those that have passed
    device: torch.device
    rows: int
    seq_len: int

    def fault(self, path: FastPath) -> str | None:
        """How `path` differs from its plain form, if it does. Raises what either raises."""
        if path == "fused_optimizer":
            return _difference(self._updates([path]), self._updates([]), TOLERANCES["exact"])

        tolerance = TOLERANCES[self.launch.rounding]
        if path == "fused_head":
            fused = self._head(compile_head_step(self.spec.recipe.train))
            return _difference(fused, self._head(eager_step, LEAST_CHUNK_TOKENS), tolerance)

        builder = self._first_block_filled([*self.beneath, path])
        for _ in range(_GRAPH_CALLS if path == "cuda_graphs" else 1):
            found = self._block(builder)
        if builder.eager_blocks:
            return builder.eager_blocks[0]
        del builder

        try:
            expected = self._block(plain := self._first_block_filled([]))
        except RuntimeError as error:
            if self.rows > 1 or not is_out_of_memory(error):
                raise
            warn(f"{path}: taken unchecked, since even one row does not fit the memory in the plain form.")
            return None
        if not _difference(found, expected, tolerance):
            return None
        return _difference(found, expected, tolerance, self._block(plain, nudge=tolerance / 10))

    def _compute(self, paths: Collection[FastPath]) -> Compute:
        return self.launch.compute(self.spec.recipe, self.device, paths)

    def _updates(self, paths: Collection[FastPath]) -> Results:
        draw = _drawing(torch.device("cpu") if self.launch.offload else self.device)
        before = {"matrix's update": draw(37, 129), "vector's update": draw(7)}
        after = [nn.Parameter(tensor.clone()) for tensor in before.values()]

        keys = self.spec.recipe.optim.model_copy(
            update={"betas": (0.8, 0.9), "eps": 0.1}
        )  # so that each shows
        optimizer = adamw(keys, self._compute(paths))([{"params": after, "lr": 0.1, "weight_decay": 0.5}])
        for _ in range(3):
            for parameter in after:
                parameter.grad = draw(*parameter.shape)
            optimizer.step()
        return {name: new.detach() - old for (name, old), new in zip(before.items(), after, strict=True)}

    def _head(self, step: Step, at_once: int | None = None) -> Results:
        draw, vocabulary = (
            _drawing(self.device),
            len(self.spec.meta_model.get_output_embeddings().weight),
        )
        tokens = min(self.rows * self.seq_len, chunk_tokens(self.device.type, vocabulary))
        # Logits this far apart make the softmax a good part of the gradient, beside the target.
        hidden, weight = draw(tokens, _HEAD_WIDTH).requires_grad_(), draw(vocabulary, _HEAD_WIDTH) / 2
        transform = self.spec.behaviour.transform or PLAIN
        weight *= (transform.cap / 8 if transform.cap else 1) / transform.scale  # a cap has to show

        head = Head(weight, None, self.launch.dtype, step, transform)
        targets = torch.linspace(0, head.vocabulary - 1, tokens, device=self.device).long()
        pieces = zip(hidden.split(at_once or tokens), targets.split(at_once or tokens), strict=True)
        loss = torch.stack([head.loss(states, wanted, 0.5) for states, wanted in pieces]).sum()
        return {"loss": loss.detach(), "input's gradient": torch.autograd.grad(loss, hidden)[0]}

    def _first_block_filled(self, paths: Collection[FastPath]) -> ModelBuilder:
        """With all outside the blocks too. The run's own weights may be zeros, which would hide a fault."""
        builder, draw = ModelBuilder(self.spec, self._compute(paths), resuming=False), _drawing(self.device)
        later = set(blocks_of(builder.model)[1][1:].parameters())
        for name, parameter in builder.model.named_parameters():
            if parameter not in later:
                shape, launch = parameter.shape, self.launch
                is_gain = len(shape) == 1 and not name.endswith("bias")
                value = draw(*shape).mul_(max(shape[-2:], default=1) ** -0.5).add_(is_gain)
                builder.fill(parameter, value, launch.dtype if launch.sharded else None)
        if not self.launch.sharded:
            builder.keep_residual_in_fp32()
        return builder

    def _block(self, builder: ModelBuilder, nudge: float = 0.0) -> Results:
        """The first block's output and gradients, on what the model passes to it."""
        block, config = blocks_of(builder.model)[1][0], builder.model.config
        torch.compiler.cudagraph_mark_step_begin()
        args, kwargs = _arguments_of(block, builder, self._batch())
        hidden = args[0] if args else kwargs["hidden_states"]
        hidden.detach().mul_(1 + nudge * _drawing(self.device)(*hidden.shape).flip(-1))
        hidden.requires_grad_()

        # Compiled dropout draws other masks.
        block.train(not any(getattr(config, key) for key in without_dropout(config)))
        for name, module in block.named_modules():
            if "lora_dropout" in name and self.spec.recipe.tuning.dropout:
                module.eval()
        with builder.language_model.autocast(self.device):
            output = block(*args, **kwargs)
        output = output if isinstance(output, Tensor) else output[0]

        leaves = {"input": hidden} | {name: p for name, p in block.named_parameters() if p.requires_grad}
        upstream = _drawing(self.device)(*output.shape).to(output.dtype) / 64  # sums stay within fp16
        gradients = torch.autograd.grad(output, list(leaves.values()), upstream, materialize_grads=True)
        results = {"output": output, **{f"{k}'s gradient": g for k, g in zip(leaves, gradients, strict=True)}}
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in results.items()}

    def _batch(self) -> Inputs:
        length, vocabulary = self.seq_len, self.spec.config.get_text_config().vocab_size
        ids = torch.randint(vocabulary, (self.rows, length), generator=torch.Generator().manual_seed(0))
        example_lengths = length // 5 + 1 + torch.arange(self.rows)[:, None] % 3
        positions = torch.arange(length) % example_lengths if self.spec.recipe.data.packed else None
        return Inputs.of(ids, ids, positions).to(self.device)


class _Reached(Exception):
    """The forward pass has got as far as it needs to."""


def _arguments_of(block: nn.Module, builder: ModelBuilder, batch: Inputs) -> tuple[Any, dict[str, Any]]:
    calls = []

    def stop(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        calls.append((args, kwargs))
        raise _Reached

    with block.register_forward_pre_hook(stop, with_kwargs=True), torch.no_grad(), suppress(_Reached):
        builder.language_model(batch, StepLoss())
    return calls[0]


def _drawing(device: torch.device) -> Callable[..., Tensor]:
    """Normal numbers, the same for both forms, that leave the global generators alone."""
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device=device)


def _difference(
    found: Results, expected: Results, tolerance: float, nudged: Results | None = None
) -> str | None:
    def size(tensor: Tensor) -> float:
        return tensor.float().square().mean().sqrt().item()

    # Some gradients, such as that of the keys' bias, are nothing but rounding, so the others set the scale.
    gradients = sorted(size(tensor) for name, tensor in expected.items() if "gradient" in name)
    for name, tensor in expected.items():
        scale = max(size(tensor), gradients[len(gradients) // 2] if ".bias" in name else 0.0)
        error = size(found[name].float() - tensor.float())
        noise = size(nudged[name].float() - tensor.float()) if nudged else 0.0
        if not error <= max(tolerance * scale, _NOISE_MARGIN * noise):
            return f"its {name} differs from the plain form's by {error / max(scale, 1e-30):.1%}"
    return None
