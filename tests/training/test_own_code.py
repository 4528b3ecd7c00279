"""A user's loss, optimizer and evaluations, on one process. tests/parallel has them on the other layouts."""

import gc
import itertools
import weakref
from functools import partial

import pytest
import torch
from torch.nn import functional

from samestep import InputError, Objective, Trainer, inspect, plan, train, verify
from tests.own_code import CODE, PROBE, Focal, Odd, plain_focal
from tests.plain import assert_plain
from tests.tiny import assert_same_run, curve, metrics_of, record_of, tiny_recipe, weights_of


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, text):
    return train(tiny_recipe(tmp_path_factory.mktemp("own") / "run", text), **CODE).run_dir


def test_they_give_the_plain_loops_run(unbroken, tmp_path, text):
    recipe = tiny_recipe("unused", text)
    model = assert_plain(unbroken, recipe, tmp_path, loss_of=plain_focal, optimizer=Odd).eval()

    assert curve(unbroken, "positions") == [sum(range(16))] * 4  # for each row, since `count` counts those
    assert curve(unbroken, "nll")[0] / 16 == pytest.approx(curve(unbroken, "val_loss")[0], rel=0.02)
    assert curve(unbroken, "probe")[-1] == pytest.approx(-model(PROBE, labels=PROBE).loss.item(), rel=1e-5)
    reply = model.generate(torch.tensor([list(b"the")]), max_new_tokens=2, do_sample=False)[0, 3:]
    assert curve(unbroken, "reply")[-1] == reply.sum()


def test_a_head_with_a_soft_cap_gives_the_same_scores(tmp_path, text):
    keys = {"head_dim": 8, "num_key_value_heads": 1, "final_logit_softcapping": 0.5}
    recipe = tiny_recipe(
        tmp_path / "run", text, "gemma2", **{f"model__config__{k}": v for k, v in keys.items()}
    )
    assert_plain(train(recipe, objective=Focal()).run_dir, recipe, tmp_path, loss_of=plain_focal)


@pytest.mark.parametrize("arch", ["llama", "bloom"])
def test_the_batch_is_the_rows_that_inspect_shows_and_the_scores_lie_under_them(tmp_path, replies, arch):
    seen = []

    class Watching(Objective):
        def loss(self, scores, batch):
            assert ((scores.logprobs != 0) == (batch.targets != -100)).all()
            assert ((scores.logsumexp != 0) == (batch.targets != -100)).all()
            seen.extend(torch.stack([batch.input_ids, batch.position_ids, batch.targets], 1).tolist())
            return -scores.logprobs.sum(), {}

    recipe = tiny_recipe(tmp_path / "own", replies, arch, train__steps=2)
    if arch == "bloom":  # it runs each example by itself
        recipe = tiny_recipe(tmp_path / "own", replies, arch, train__steps=2, model__config={"n_layer": 2})
    trainer = Trainer(recipe, objective=Watching())
    seen.clear()
    trainer.fit()
    assert seen == [[row.input_ids, row.position_ids, row.targets] for row in inspect(recipe, rows=14)]
    assert_same_run(tmp_path / "own", train(recipe, {"run_dir": tmp_path / "built-in"}).run_dir)


def test_z_loss_and_groups_give_the_plain_loops_run(tmp_path, text, capsys):
    groups = [{"match": "wte|ln_f", "lr": 0.01, "weight_decay": 0.05}, {"match": "wte|mlp", "lr": 0}]
    recipe = tiny_recipe(tmp_path / "run", text, objective__z_loss=0.1, optim__groups=groups)

    def loss_of(model, rows):
        ids, targets = (torch.tensor([getattr(row, key) for row in rows]) for key in ("input_ids", "targets"))
        logits = model(ids).logits.flatten(0, 1)
        return functional.cross_entropy(logits, targets.flatten()) + 0.1 * logits.logsumexp(1).square().mean()

    def settings_of(name):
        return (
            {"lr": 0.01, "weight_decay": 0.05}
            if "wte" in name or "ln_f" in name
            else {"lr": 0}
            if "mlp" in name
            else {}
        )

    run = train(recipe).run_dir
    said = capsys.readouterr().err
    assert "vectors that match wte|ln_f: lr 0.01, weight decay 0.05, 48 parameters in 2 tensors" in said
    assert (
        f"matrices that match wte|mlp: lr 0, weight decay 0.3, {6 * 24 * 37:,} parameters in 6 tensors"
        in said
    )
    assert_plain(run, recipe, tmp_path, loss_of=loss_of, settings_of=settings_of)
    line = metrics_of(run)[1]
    assert line["loss"] == pytest.approx(line["cross_entropy"] + line["z_loss"])


@pytest.mark.parametrize(
    ("matches", "message"),
    [
        (["embed_tokens"], "'embed_tokens' matches no parameter"),
        (["lm_head"], "tied to transformer.wte.weight"),
        (["attn", "c_attn"], "'c_attn' matches only what an earlier entry has taken"),
        (["("], "should be a regular expression"),
    ],
)
def test_a_group_that_decides_nothing_is_refused(text, matches, message):
    with pytest.raises(InputError, match=f"optim.groups.*{message}"):
        plan(tiny_recipe("unused", text, optim__groups=[{"match": match, "lr": 1} for match in matches]))


class Both(torch.optim.Optimizer):
    """Torch's Muon for the matrices, and Adam for the rest."""

    def __init__(self, groups):
        super().__init__(groups, {})
        self.inner = [torch.optim.Muon(groups[:1], ns_steps=1), torch.optim.Adam(groups[1:])]

    def step(self):
        for one in self.inner:
            one.step()


class Normalised(torch.optim.SGD):
    """By a running norm over all tensors."""

    def step(self):
        norm = torch.stack([p.grad.norm() for group in self.param_groups for p in group["params"]]).norm()
        self.state["norm"] = 0.5 * self.state.get("norm", norm) + 0.5 * norm
        for weight in (p for group in self.param_groups for p in group["params"]):
            weight.grad /= self.state["norm"]
        super().step()


class Noisy(torch.optim.SGD):
    def step(self):
        for weight in (p for group in self.param_groups for p in group["params"]):
            weight.grad += torch.randn_like(weight)
        super().step()


class ByIndex(torch.optim.SGD):
    """Each tensor's running norm, under its place among those that this process holds."""

    def step(self):
        norms = vars(self).setdefault("norms", {})
        for index, weight in enumerate(p for group in self.param_groups for p in group["params"]):
            norms[index] = 0.9 * norms.get(index, 0) + weight.grad.norm().item()
            weight.grad /= norms[index]
        super().step()


class Adaptive(torch.optim.SGD):
    """Like Prodigy: a sum over all tensors sets the rate, once it has grown enough."""

    def step(self):
        squares = sum(p.grad.square().sum().item() for group in self.param_groups for p in group["params"])
        for group in self.param_groups:
            group["squares"] = group.get("squares", 0.0) + squares
            group["lr"] /= max(1, group["squares"] / 1e20)
        super().step()


SHARDED, PIPELINE = {"zero2", "fsdp"}, {"pipeline"}
OPTIMIZERS = {
    "odd": (Odd, set()),
    "nadam": (torch.optim.NAdam, set()),
    "adagrad": (torch.optim.Adagrad, set()),
    "adafactor": (torch.optim.Adafactor, SHARDED),
    "muon": (Both, SHARDED),
    "normalised": (Normalised, SHARDED | PIPELINE),
    "noisy": (Noisy, SHARDED | PIPELINE),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_resumes_to_the_bit_and_is_refused_only_where_it_would_differ(tmp_path, text, name):
    optimizer, refusing = OPTIMIZERS[name]
    recipe = tiny_recipe(tmp_path / "run", text, train__steps=3, eval__tokens=0)
    for stop in (0, 2, None):
        train(recipe, {"train.stop_at_step": stop}, optimizer=optimizer)
    assert_same_run(
        tmp_path / "run", train(recipe, {"run_dir": tmp_path / "a"}, optimizer=optimizer).run_dir, 0
    )

    refused = {}
    for layout in ("ddp", "zero2", "fsdp", "pipeline"):
        stages = {"parallel.pipeline_stages": 2 if layout == "pipeline" else 1}
        try:
            plan(recipe, stages, layout=layout, gpus=2, optimizer=optimizer)
        except InputError as error:
            refused[layout] = str(error)
    assert refused.keys() == refusing
    assert all(message.startswith("optimizer: ") and "DDP" in message for message in refused.values())


@pytest.mark.parametrize("optimizer", [ByIndex, Adaptive])
def test_numbers_that_would_differ_between_processes_keep_an_optimizer_off_a_pipeline(text, optimizer):
    recipe = tiny_recipe("unused", text)
    assert plan(recipe, layout="ddp", gpus=2, optimizer=optimizer).steps == 4
    with pytest.raises(InputError, match="depends on others"):
        plan(recipe, {"parallel.pipeline_stages": 2}, layout="pipeline", gpus=2, optimizer=optimizer)


def test_plan_counts_the_optimizers_own_state_and_verify_takes_the_code(text):
    recipe = tiny_recipe("unused", text)
    adamw, sgd, odd = (
        plan(recipe, optimizer=one).memory["optimizer"] for one in (None, torch.optim.SGD, Odd)
    )
    assert (sgd, odd) == (0, 2 * adamw)
    found = verify(recipe, steps=1, **CODE)
    assert found.passed
    assert found.differences[0].found != verify(recipe, steps=1).differences[0].found


class Forgetful(torch.optim.SGD):
    def __init__(self, groups):
        super().__init__(groups)
        self.last = {}

    def step(self):
        for weight in (p for group in self.param_groups for p in group["params"]):
            self.last[weight] = weight.grad = weight.grad + self.last.get(weight, 0)
        super().step()


class NormsById(torch.optim.SGD):
    def step(self):
        norms = vars(self).setdefault("norms", {})
        for weight in (p for group in self.param_groups for p in group["params"]):
            norms[id(weight)] = norms.get(id(weight), 0) + weight.grad.norm().item()
            weight.grad /= norms[id(weight)]
        super().step()


def lookahead(groups, key):
    """With slow weights that no step of a trial reads."""
    made = torch.optim.SGD(groups)
    made.slow = {key(p): p.detach().clone() for group in groups for p in group["params"]}
    return made


def objective(loss, **more):
    return type("Mine", (Objective,), {"loss": lambda self, scores, batch: loss(scores.logprobs), **more})()


def total(found):
    return -found.sum(), {}


def thinned(found):
    return found * (torch.rand_like(found) > 0.3)


CALLS, LEARNED = itertools.count(), torch.ones(1, requires_grad=True)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ({"objective": Focal}, "objective: should be an instance"),
        ({"objective": objective(lambda found: (-found.mean(), {}))}, "loss is .* not a mean"),
        (
            {"objective": objective(lambda found: (found.sum(), {"least": found.min()}))},
            "least is .* not a mean",
        ),
        ({"objective": objective(lambda found: found.sum())}, "should return the loss and a dict"),
        ({"objective": objective(lambda found: (found, {}))}, r"has the shape \[4, 16\]"),
        ({"objective": objective(lambda found: (found.sum().detach(), {}))}, "has no gradient"),
        ({"objective": objective(lambda found: (found.sum(), {"lr": 0}))}, "objective: 'lr' is taken"),
        (
            {"objective": Focal(), "overrides": ["objective.z_loss=0.1"]},
            "objective.z_loss: is for the built-in",
        ),
        ({"objective": Focal(), "evals": {"nll": len}}, "evals: 'nll' is taken"),
        ({"evals": {"val_loss": len}}, "evals: 'val_loss' is taken"),
        ({"evals": [len]}, "evals: should be a mapping"),
        ({"on_step": 3}, "on_step: should be a function"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "optimizer: should be a function"),
        ({"optimizer": torch.optim.Muon}, "optimizer: fails on small tensors: ValueError"),
        ({"optimizer": lambda groups: torch.optim.SGD(groups[:1])}, "leaves out the vectors"),
        ({"optimizer": Forgetful}, "could not resume"),
        ({"optimizer": NormsById}, "could not resume"),
        ({"optimizer": partial(lookahead, key=id)}, "in `slow`.*could not resume"),
        ({"optimizer": partial(lookahead, key=lambda p: p)}, "in `slow`.*could not resume"),
        ({"objective": objective(lambda found: (thinned(found).mean(), {}))}, "loss is .* not a mean"),
        ({"objective": objective(lambda found: total(found * next(CALLS)))}, "Keep no state"),
        ({"objective": objective(lambda found: total(found * LEARNED))}, "nothing would train"),
        ({"objective": objective(total, count=lambda _, batch: batch.targets.sum(1))}, "count has the shape"),
        (
            {"objective": objective(total, count=lambda _, batch: batch.targets.fill_(-100).numel())},
            "writes into batch.targets",
        ),
        ({"overrides": ["objective.z_loss=0.1"], "evals": {"z_loss": len}}, "evals: 'z_loss' is taken"),
    ],
)
def test_code_that_cannot_be_trained_with_is_refused_before_anything_is_written(
    tmp_path, text, code, message
):
    with pytest.raises(InputError, match=message):
        Trainer(tiny_recipe(tmp_path / "run", text), **code)
    assert not (tmp_path / "run").exists()


def test_on_step_stops_the_run_which_resumes_only_with_its_code(tmp_path, text, unbroken, capsys):
    recipe, lines = tiny_recipe(tmp_path, text), []
    stopped = train(recipe, on_step=lambda line: lines.append(line) or line["step"] == 2, **CODE)
    assert (stopped.status, stopped.step, record_of(tmp_path)["stopped_by"]) == ("stopped", 2, "on_step")
    assert lines == metrics_of(tmp_path)

    for code, message in [
        ({}, "with the objective Focal and the optimizer Odd. To resume it"),
        ({"objective": Focal()}, "with the optimizer Odd. To resume it"),
        (CODE | {"optimizer": torch.optim.Adam}, "optimizer: Odd before, Adam now"),
    ]:
        with pytest.raises(InputError, match=message):
            train(recipe, **code)

    assert train(recipe, on_step=len, **CODE).status == "finished"  # a number is no request to stop
    assert_same_run(tmp_path, unbroken, 0)
    train(recipe, objective=Focal(), optimizer=partial(Odd, beta=0.5))
    said = capsys.readouterr().err
    assert "optimizer.beta: 0.8 before, 0.5 now" in said
    assert 'evals: ["probe", "reply"] before, null now' in said


def test_a_random_sum_resumes_to_the_bit_and_the_callers_generator_is_left_alone(tmp_path, text):
    recipe = tiny_recipe(tmp_path / "run", text, train__steps=2, eval__tokens=0)
    code, before = {"objective": objective(lambda found: total(thinned(found)))}, torch.get_rng_state()
    for overrides in ({"train.stop_at_step": 1}, {}, {"run_dir": tmp_path / "whole"}):
        train(recipe, overrides, **code)
    assert_same_run(tmp_path / "run", tmp_path / "whole", 0)
    assert torch.equal(torch.get_rng_state(), before)


def test_settings_that_would_not_take_effect_are_told(tmp_path, text, capsys):
    recipe, loss = tiny_recipe(tmp_path, text, train__stop_at_step=1, eval__tokens=0), objective(total)
    optimizer = partial(type("Averaging", (torch.optim.AdamW,), {"eval": print}), lr=1e-5)
    train(recipe, objective=loss, optimizer=optimizer, on_step=lambda line: setattr(loss, "at", line["step"]))
    first, second, third = [
        line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")
    ]
    assert "lr=1e-05 has no effect" in first
    assert "Averaging.eval is never called" in second
    assert "on_step changed the objective's `at`" in third


def test_a_run_begun_without_code_is_not_resumed_with_some(tmp_path, text):
    train(tiny_recipe(tmp_path, text, train__stop_at_step=1))
    with pytest.raises(InputError, match="objective: the built-in one before, Focal now"):
        train(tiny_recipe(tmp_path, text), objective=Focal())


def test_trainers_that_are_made_together_do_not_touch_each_other(tmp_path, text, unbroken):
    other = tiny_recipe(
        tmp_path / "other", text, seed=5, train__precision="fp16", model__config__resid_pdrop=0.5
    )
    trainers = [Trainer(other), Trainer(tiny_recipe(tmp_path / "run", text), **CODE), Trainer(other)]
    model = weakref.ref(trainers[0].model.model)
    assert [trainer.fit().status for trainer in trainers[:2]] == ["finished"] * 2
    assert_same_run(tmp_path / "run", unbroken, 0)
    gc.collect()
    assert model() is None

    before = weights_of(tmp_path / "other")
    with pytest.raises(InputError, match="has changed since this Trainer was made"):
        trainers[2].fit()
    assert record_of(tmp_path / "other")["status"] == "finished"
    torch.testing.assert_close(weights_of(tmp_path / "other"), before, rtol=0, atol=0)


def test_fit_goes_on_after_a_stop(tmp_path, text, unbroken):
    trainer = Trainer(tiny_recipe(tmp_path, text), on_step=lambda line: line["step"] in (0, 3), **CODE)
    assert [trainer.fit().step for _ in range(4)] == [0, 3, 4, 4]
    assert_same_run(tmp_path, unbroken, 0)
