from types import SimpleNamespace

import pytest

from samestep import InputError, load_recipe
from samestep.parallel.launch import read_launch
from samestep.training.agreement import require_same_everywhere
from samestep.training.job import open_job
from tests.tiny import tiny_recipe


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ("seed=1", "seed"),
        ("model.config.activation_function=relu", "model.config"),
        ("model.init.matrix_std=0.1", "model.init"),
        ("data.shuffle=false", "data"),
        ("data.seq_len=8", "data"),
        ("parallel.pipeline_schedule=gpipe", "parallel"),
        ("samples.prompts=the", "samples"),
    ],
)
def test_machines_with_different_recipes_are_refused(text, change, key):
    sent = []

    def gather(value):
        sent.append(value)
        return sent

    def join(recipe):
        job = open_job(recipe, read_launch(recipe))
        require_same_everywhere(job, SimpleNamespace(gather=gather))

    recipe = tiny_recipe("unused", text)
    join(recipe)
    join(recipe)
    with pytest.raises(InputError, match=rf"{key}\S*: differs between process 0 and process 2"):
        join(load_recipe(recipe, [change]))
