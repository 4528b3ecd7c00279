import pytest

from samestep import InputError
from tests.model.stock import saved_model
from tests.model.test_building import job_of

LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_scaling": LINEAR},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": LINEAR},
    ],
)
def test_a_rotary_scaling_keeps_the_models_base(tmp_path, text, keys):
    stock = saved_model(tmp_path, "llama", rope_theta=5e5).model.rotary_emb
    meta_model = job_of(text, model__pretrained=str(tmp_path), model__config=keys).spec.meta_model
    assert meta_model.model.rotary_emb.inv_freq.tolist() == pytest.approx((stock.inv_freq / 2).tolist())


def test_head_dim_is_taken_where_the_model_reads_it(text):
    job = job_of(text, "qwen2", model__config__head_dim=16, model__config__num_key_value_heads=1)
    assert job.spec.meta_model.model.layers[0].self_attn.q_proj.out_features == 3 * 16


@pytest.mark.parametrize(
    ("arch", "key", "value", "message"),
    [
        ("gpt_neox", "head_dim", 16, "no such key"),
        ("gpt2", "rope_scaling", LINEAR, "no such key"),
        ("llama", "rope_scaling", 2, "should be a mapping"),
        ("llama", "rope_scaling", {"factor": 2.0}, "needs a rope_type"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(text, arch, key, value, message):
    with pytest.raises(InputError, match=message):
        job_of(text, arch, **{f"model__config__{key}": value})
