"""A state dict under Transformers' own names, such as a Llama's, with the config that it lacks."""

import os

import torch
from transformers import AutoConfig, PreTrainedConfig

from samestep.convert.matching import empty_model, require_match, shapes_of
from samestep.convert.saved import Saved, Tensors
from samestep.errors import InputError, first_line
from samestep.files import refuse_url


def as_configured(saved: Saved, name: str) -> tuple[PreTrainedConfig, Tensors]:
    refuse_url(name, "--config")
    if name.endswith(".json") and not os.path.exists(name):  # noqa: PTH110
        raise InputError(f"--config: there is no file {name}. Name the model's config.json.")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        model = empty_model(config)
    except Exception as error:  # each architecture checks its settings in its own way
        raise InputError(
            f"--config: {name} describes no causal language model ({first_line(error).rstrip('.')}). "
            'Name a Transformers config.json, which holds a line such as "model_type": "llama".'
        ) from None

    tensors = dict(saved.tensors)
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    for copy, original in ties.items():
        if kept := [tensors[tied] for tied in (original, copy) if tied in tensors]:  # writers keep either
            tensors.setdefault(original, kept[0])
            tensors.setdefault(copy, kept[0])
    require_match(tensors, shapes_of(model), saved.path, f"the {config.model_type} model of {name}")

    for copy, original in ties.items():
        if not torch.equal(tensors[copy], tensors[original]):
            raise InputError(
                f"{saved.path}: {copy} differs from {original}, but {name} ties them. "
                "Set tie_word_embeddings to false there."
            )
    return config, tensors
