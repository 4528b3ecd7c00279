"""The files of a stock model other than its weights."""

import copy
import tempfile
from pathlib import Path

from transformers import GenerationConfig

from samestep.data.corpus import Corpus
from samestep.model.spec import ModelSpec
from samestep.model.transformers_internals import stand_alone


def stock_files(spec: ModelSpec, corpus: Corpus) -> dict[str, bytes]:
    """By name. Every checkpoint carries them, so that it can be exported with nothing else at hand."""
    config = copy.deepcopy(spec.config)
    config.architectures = [type(spec.meta_model).__name__]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config.save_pretrained(folder)
        _generation_config(spec, corpus).to_json_file(folder / "generation_config.json")
        corpus.tokenizer.save(folder)
        found = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}
    return files | (spec.code.files if spec.code else {})


def _generation_config(spec: ModelSpec, corpus: Corpus) -> GenerationConfig:
    inherited = spec.pretrained.generation_config() if spec.pretrained else None
    settings = inherited or GenerationConfig.from_model_config(spec.config)
    stand_alone(settings)

    ends = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
    ends = [int(token) for token in dict.fromkeys([*corpus.stop_ids, *ends]) if token is not None]
    if ends:
        settings.eos_token_id = ends if len(ends) > 1 else ends[0]
        if settings.pad_token_id is None:
            settings.pad_token_id = ends[0]

    # Rows of the head beyond the tokenizer stand for no text.
    beyond = range(corpus.tokenizer.vocab_size, spec.config.get_text_config().vocab_size)
    if beyond:
        settings.suppress_tokens = sorted({*(settings.suppress_tokens or []), *beyond})
    return settings
