"""The frozen model that a student is distilled from."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from samestep.config import Recipe
from samestep.config.training import Model, Tuning
from samestep.console import warn
from samestep.data.tokenizers import Tokenizer, load_tokenizer
from samestep.errors import InputError
from samestep.model.anatomy import context_of
from samestep.model.attention import attention_for_any_length
from samestep.model.building import Compute, ModelBuilder
from samestep.model.divergence import AtTheHead
from samestep.model.inputs import Inputs
from samestep.model.language_model import StepLoss
from samestep.model.pretrained import Pretrained
from samestep.model.spec import ModelSpec

_KEY = "objective.teacher"


class Teacher:
    """Whole on each process that computes the student's head, in the precision of the run's arithmetic."""

    def __init__(self, spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> None:
        builder = ModelBuilder(spec, Compute(device, dtype, dtype, frozenset()), resuming=False)
        builder.materialize(builder.model.requires_grad_(False).parameters())
        builder.keep_residual_in_fp32()

        self._model = builder.language_model.eval()
        self._model.routing, self._model.aux_weight = None, 0.0
        few = torch.zeros(1, 2, dtype=torch.int64)
        self(Inputs.of(few, few).to(device))  # the first call holds full logits

    @torch.no_grad()
    @attention_for_any_length()
    def __call__(self, inputs: Inputs) -> AtTheHead:
        self._model(inputs, keeper := _Keeper())
        return keeper.found


class _Keeper(StepLoss):
    def of(self, found: AtTheHead) -> Tensor:
        self.found = found
        return found.states.new_zeros((), dtype=torch.float32)


def open_teacher(
    recipe: Recipe, tokenizer: Tokenizer, student: PreTrainedConfig, *, trust_remote_code: bool
) -> ModelSpec | None:
    """No weights are read yet."""
    if not (name := recipe.objective.teacher):
        return None
    files = Pretrained(name, None, trust_remote_code=trust_remote_code, subject=f"{_KEY}: {name}")
    config = files.config()
    config.dtype = torch.float32

    if (context := context_of(config)) and context < recipe.longest_seq_len:
        raise InputError(f"{_KEY}: the context of {name} is {context}. Shorten data.seq_len to that.")
    rows, needed = config.get_text_config().vocab_size, student.get_text_config().vocab_size
    if rows < min(needed, tokenizer.vocab_size):
        raise InputError(
            f"{_KEY}: {name} knows {rows:,} tokens, and the student {min(needed, tokenizer.vocab_size):,}. "
            "Give the student the teacher's `tokenizer`, with no model.add_tokens."
        )
    _require_same_tokens(files, tokenizer, is_chat=recipe.data.kind == "chat")

    train = recipe.train.model_copy(update={"activation_checkpointing": False})
    own = recipe.model_copy(update={"model": Model(pretrained=name), "tuning": Tuning(), "train": train})
    return ModelSpec(own, config, files)


def _require_same_tokens(teacher: Pretrained, tokenizer: Tokenizer, *, is_chat: bool) -> None:
    """A tuned model often renames tokens that its base kept in reserve, so those only get a warning."""
    try:
        own = load_tokenizer(teacher.place)
    except InputError:
        warn(f"{_KEY}: {teacher.name} has no tokenizer, so that its ids are the student's is unchecked.")
        return
    ours, theirs = tokenizer.hf(), own.hf()
    if is_chat and theirs.chat_template not in (None, ours.chat_template):
        warn(
            f"{_KEY}: {teacher.name} was tuned on another chat template than this run's, so it may not teach "
            f"the student to stop. Set data.chat.template={teacher.name}."
        )
    spelt = {token: text for text, token in theirs.get_vocab().items()}
    other = sorted((token, text) for text, token in ours.get_vocab().items() if spelt.get(token) != text)
    added = ours.get_added_vocab()
    if other:
        token, text = next((pair for pair in other if pair[1] not in added), other[0])
        finding = (
            f"{_KEY}: id {token} is {text!r} for the student, and {spelt.get(token)!r} for {teacher.name}."
        )
        if text not in added:
            raise InputError(f"{finding} Choose a teacher with the same vocabulary.")
        warn(finding)
