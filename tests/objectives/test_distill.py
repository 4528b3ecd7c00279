import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

from samestep import InputError, Objective, train
from samestep.data.tokenizers import chars_tokenizer
from samestep.model import head
from samestep.model.divergence import divergence, taught_by
from samestep.model.head import FullLogits, Head
from samestep.model.torch_internals import TorchDispatchMode
from samestep.model.transform import Transform
from tests.plain import assert_same_logits, assert_same_steps, examples_of, plain_steps
from tests.tiny import save_base, tiny_recipe


def kl(ours, theirs, temperature):
    ours, theirs = (logits.div(temperature).log_softmax(1) for logits in (ours, theirs))
    return functional.kl_div(ours, theirs, log_target=True, reduction="sum") * temperature**2


def plain_distillation(teacher, temperature=1, sft_weight=0):
    def loss_of(model, rows):
        examples = [example for row in rows for example in examples_of(row)]
        targets = torch.cat([targets for _, targets in examples])
        ours, theirs = (
            torch.cat([one(inputs[None]).logits[0] for inputs, _ in examples])[targets != -100, :257]
            for one in (model, teacher)
        )
        supervised = functional.cross_entropy(ours, targets[targets != -100])
        return kl(ours, theirs.detach(), temperature) / len(ours) + sft_weight * supervised

    return loss_of


@pytest.mark.parametrize(
    ("data", "teacher", "keys"),
    [
        ("text", {"arch": "gpt2", "n_layer": 1, "vocab_size": 260}, {}),
        # BLOOM runs each example by itself, and so takes them in another order than the student.
        (
            "replies",
            {"arch": "bloom", "n_layer": 1, "n_head": 2, "hidden_size": 16},
            {"temperature": 2, "sft_weight": 0.3},
        ),
    ],
)
def test_it_takes_the_steps_of_plain_pytorch(request, tmp_path, llama, data, teacher, keys):
    folder = save_base(tmp_path / "teacher", seed=1, **teacher)
    objective = {"name": "distill", "teacher": folder, **keys}
    recipe = tiny_recipe(
        tmp_path / "run",
        request.getfixturevalue(data),
        model__pretrained=llama,
        objective=objective,
        train__steps=2,
    )
    train(recipe, {"train.stop_at_step": 1})
    train(recipe)

    model, taught = (AutoModelForCausalLM.from_pretrained(place) for place in (llama, folder))
    assert_same_steps(tmp_path / "run", plain_steps(model, recipe, plain_distillation(taught, **keys)))
    assert_same_logits(tmp_path / "run/model", model)

    save_base(folder, seed=2, **teacher)
    with pytest.raises(InputError, match=r"objective\.teacher: these are not the weights"):
        train(recipe, {"train.steps": 3})


def test_a_users_objective_may_use_the_divergence(tmp_path, text, llama):
    class Doubled(Objective):
        def loss(self, scores, batch):
            return 2 * scores.divergence(), {}

    recipe = tiny_recipe(tmp_path / "run", text, objective__teacher=llama, train__steps=1, eval__tokens=0)
    built_in = train(recipe, {"objective.name": "distill", "run_dir": tmp_path / "built-in"}).metrics
    assert train(recipe, objective=Doubled()).metrics["loss"] == pytest.approx(2 * built_in["loss"])


class Largest(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.numbers = max(self.numbers, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("transform", [Transform(), Transform(scale=2, cap=3)])
def test_neither_models_logits_are_held_whole(monkeypatch, transform):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 1)
    torch.manual_seed(0)
    leaves = hidden, weight, bias = [
        torch.randn(shape, requires_grad=True) for shape in [(700, 8), (50, 8), (50,)]
    ]
    states, their_weight = torch.randn(700, 5), torch.randn(50, 5)

    with Largest() as largest:
        taught = taught_by(Head(their_weight, None, torch.float32), states, 1.5)
        found = divergence(Head(weight, bias, torch.float32, transform=transform), hidden, taught, 1.5, 0.25)
        gradients = torch.autograd.grad(found, leaves)
    assert largest.numbers == head.LEAST_CHUNK_TOKENS * 50

    logits = (hidden @ weight.T + bias) * transform.scale
    logits = (logits / transform.cap).tanh() * transform.cap if transform.cap else logits
    expected = kl(logits, states @ their_weight.T, 1.5)
    torch.testing.assert_close([found, divergence(FullLogits(), logits, taught, 1.5, 1)], [expected] * 2)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, leaves), rtol=1e-4, atol=1e-4)


def test_a_teacher_must_share_the_vocabulary_and_the_context(tmp_path, text, llama):
    recipe = tiny_recipe(tmp_path / "run", text, objective__name="distill")
    other = save_base(tmp_path / "other")
    chars_tokenizer(map(chr, range(1000, 1257))).save(other)

    for keys, message in [
        ({}, "distill needs one"),
        ({"objective.teacher": other}, "id 0 is .* same vocabulary"),
        ({"objective.teacher": llama, "model.add_tokens": "<x>"}, "knows 257 tokens, and the student 258"),
        (
            {
                "objective.teacher": llama,
                "data.seq_len": 224,
                "train.batch_tokens": 224,
                "model.config.n_positions": 224,
            },
            "context of .* is 160",
        ),
        ({"objective": {"teacher": llama, "name": "lm"}}, "has no effect"),
    ]:
        with pytest.raises(InputError, match=rf"objective\.teacher: .*{message}"):
            train(recipe, keys)
