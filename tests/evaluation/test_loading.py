import pytest
import torch
from safetensors.torch import load_file, save_file

from samestep.errors import InputError
from samestep.inference.generate import generate
from samestep.inference.loading import load

DEFAULTS = {"tokenizer": None, "device": "cpu", "precision": "auto"}


@pytest.fixture
def folder(sharp_model, byte_tokenizer, saved):
    return saved(sharp_model(byte_tokenizer.vocab_size).bfloat16(), byte_tokenizer)


@pytest.mark.parametrize(("precision", "dtype"), [("auto", torch.float32), ("bf16", torch.bfloat16)])
def test_a_cpu_computes_in_fp32_unless_asked_whatever_was_saved(folder, precision, dtype):
    assert load(folder, **DEFAULTS | {"precision": precision}).model.dtype == dtype


@pytest.mark.parametrize(
    "damage",
    [
        lambda weights: {f"_orig_mod.{name}": tensor for name, tensor in weights.items()},
        lambda weights: {name: tensor for name, tensor in weights.items() if "ln_f.bias" not in name},
        lambda weights: weights | {"transformer.ln_f.bias": torch.zeros(3)},
    ],
    ids=["renamed", "missing", "misshapen"],
)
def test_weights_that_would_be_left_random_are_refused(folder, damage):
    weights = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in damage(load_file(weights)).items()}, weights)

    with pytest.raises(InputError, match="tensors are missing or of another shape"):
        load(folder, **DEFAULTS)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("truncated", [False, True])
def test_a_lost_or_truncated_file_is_refused(folder, command, name, truncated):
    path = folder / name
    path.write_bytes(path.read_bytes()[:100]) if truncated else path.unlink()

    done = command("generate", folder)

    assert (done.status, done.out) == (2, "")
    assert str(folder) in done.err


@pytest.mark.parametrize(("name", "message"), [("absent", "is no folder"), ("config.json", "is a file")])
def test_a_path_that_is_no_folder_is_refused(folder, name, message):
    with pytest.raises(InputError, match=message):
        load(folder / name, **DEFAULTS)


def test_a_folder_without_a_tokenizer_needs_one_named(sharp_model, byte_tokenizer, folder, tmp_path):
    sharp_model(byte_tokenizer.vocab_size).bfloat16().save_pretrained(tmp_path / "bare")

    with pytest.raises(InputError, match="tokenizer"):
        generate(tmp_path / "bare", "A")
    named = generate(tmp_path / "bare", "A", tokenizer="bytes", max_new_tokens=8)
    assert named == generate(folder, "A", max_new_tokens=8)


def test_a_tokenizer_larger_than_the_model_is_refused(sharp_model, byte_tokenizer, saved):
    with pytest.raises(InputError, match="the model knows 50 tokens"):
        load(saved(sharp_model(50), byte_tokenizer), **DEFAULTS)


@pytest.mark.parametrize(("key", "value"), [("device", "cuda:99"), ("device", "gpu"), ("precision", "int4")])
def test_an_absent_device_or_precision_is_refused(folder, key, value):
    with pytest.raises(InputError, match=f"{key}: .*{value}"):
        load(folder, **DEFAULTS | {key: value})
