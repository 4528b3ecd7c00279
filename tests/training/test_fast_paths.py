"""Fast paths are really taken, and one that fails gives way to its plain form. The faults are planted."""

import itertools
from functools import partial

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

from samestep import generate, train
from samestep.model import attention, compiling
from samestep.model.building import ModelBuilder
from samestep.model.transform import PLAIN
from samestep.parallel.launch import Launch, read_launch
from samestep.training import trials
from samestep.training.fast_paths import FastPaths
from samestep.training.job import open_job
from samestep.training.trials import Trial
from tests.tiny import assert_same_run, record_of, tiny_recipe

CPU = torch.device("cpu")
COMPILE = torch.compile
WIDE = {"model__config__hidden_size": 48}  # heads of 16, which flex attention needs


@pytest.fixture
def compile_with(monkeypatch):
    """Dynamo is real. Inductor, which takes long, gives way to a backend of the test's."""

    def install(backend):
        monkeypatch.setattr(
            torch, "compile", lambda f, options=None, **keys: COMPILE(f, backend=backend, **keys)
        )

    yield install
    torch.compiler.reset()


@pytest.fixture
def take_paths(monkeypatch):
    """The CPU takes paths that only a GPU would."""

    def install(*paths):
        monkeypatch.setattr("samestep.training.job.choose_fast_paths", lambda *_: FastPaths(paths))

    return install


def run(folder, data, arch="gpt2", **keys):
    return train(tiny_recipe(folder, data, arch, train__device="cpu", **keys)).run_dir


def assert_fell_back(found, expected, capsys, path, reason):
    assert list(record_of(found)["fallbacks"]) == [path]
    assert reason in record_of(found)["fallbacks"][path]
    assert f"warning: {path}: {record_of(found)['fallbacks'][path].rstrip('.')}" in capsys.readouterr().err
    assert_same_run(found, expected)


def broken(*_, says="no kernel image is available", **__):
    raise RuntimeError(says)


@pytest.fixture(scope="module")
def plain(tmp_path_factory, text):
    return run(tmp_path_factory.mktemp("plain") / "run", text)


@pytest.mark.parametrize(
    ("arch", "keys"),
    [
        ("llama", {"train__activation_checkpointing": True}),
        ("gpt2", {"train__activation_checkpointing": True}),
        ("gpt_neox", {"tuning": {"method": "lora", "rank": 2}}),
    ],
)
def test_every_block_runs_compiled(tmp_path, text, compile_with, arch, keys):
    calls = []

    def backend(graph, _):
        assert not torch._dynamo.config.optimize_ddp
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    expected = run(tmp_path / "eager", text, arch, **keys)
    compile_with(backend)
    found = run(tmp_path / "compiled", text, arch, train__compile=True, **keys)

    assert (record_of(found)["compiled"], record_of(found)["fallbacks"]) == (True, {})
    assert len(calls) > 4 * 4 * 3  # steps, micro-batches and blocks; and the trial
    assert_same_run(found, expected)


def test_dropout_raises_no_false_alarm(tmp_path, text, compile_with):
    def other_masks(graph, _):
        return lambda *inputs: (torch.rand(1), graph(*inputs))[1]

    compile_with(other_masks)
    keys = {"model__config__resid_pdrop": 0.3, "tuning": {"method": "lora", "dropout": 0.3}}
    assert record_of(run(tmp_path, text, train__compile=True, **keys))["fallbacks"] == {}


def wrong_backward(graph, _):
    return lambda *inputs: [found if found is None else found * 1.1 for found in graph(*inputs)]


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        (broken, "no kernel image"),
        (lambda *_: broken(says="OutOfMemoryError: out of resource: triton_mm"), "out of resource"),
        (lambda graph, _: broken, "no kernel image"),
        (lambda graph, _: lambda *inputs: [found * 1.1 for found in graph(*inputs)], "output differs"),
        (aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=wrong_backward), "gradient differs"),
        (aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=broken), "no kernel image"),
    ],
    ids=[
        "compiler raises",
        "shared memory",
        "kernel raises",
        "wrong output",
        "wrong gradient",
        "backward raises",
    ],
)
def test_faulty_compiled_blocks_run_eagerly(tmp_path, text, plain, compile_with, capsys, backend, reason):
    compile_with(backend)
    found = run(tmp_path, text, train__compile=True)
    assert not record_of(found)["compiled"]
    assert_fell_back(found, plain, capsys, "compiled_blocks", reason)


def test_a_later_block_that_does_not_compile_is_named(
    tmp_path, text, plain, compile_with, capsys, monkeypatch
):
    from transformers.models.gpt2.modeling_gpt2 import GPT2Attention

    def forward(self, *args, stock=GPT2Attention.forward, **kwargs):
        if self.layer_idx == 2:
            torch._dynamo.graph_break()
        return stock(self, *args, **kwargs)

    monkeypatch.setattr(GPT2Attention, "forward", forward)
    compile_with("eager")
    found = run(tmp_path, text, train__compile=True)
    assert_fell_back(found, plain, capsys, "compiled_blocks", "1 block, from block 2, did not compile")
    assert "test_fast_paths.py" in record_of(found)["fallbacks"]["compiled_blocks"]


def test_blocks_past_the_compilers_limit_are_named(tmp_path, text, compile_with):
    compile_with("eager")
    with torch._dynamo.config.patch(recompile_limit=2):
        keys = {"model__config__scale_attn_by_inverse_layer_idx": True, "model__config__n_layer": 4}
        found = run(tmp_path, text, train__compile=True, **keys)
    assert "differ too much" in record_of(found)["fallbacks"]["compiled_blocks"]


def test_a_compiler_that_is_switched_off_is_noticed(tmp_path, text, plain, capsys, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert_fell_back(
        run(tmp_path, text, train__compile=True), plain, capsys, "compiled_blocks", "switched off"
    )


def without_target(logits, targets, vocabulary, scale, transform, step=compiling.eager_step):
    loss, _ = step(logits, targets, vocabulary, scale, transform)
    return loss, (logits.float().softmax(1) * scale).to(logits.dtype)


@pytest.mark.parametrize(
    ("step", "reason"), [(broken, "no kernel image"), (without_target, "gradient differs")]
)
def test_a_faulty_head_runs_uncompiled(
    tmp_path, text, take_paths, compile_with, monkeypatch, capsys, step, reason
):
    expected = run(tmp_path / "plain", text, train__precision="bf16")
    take_paths("fused_optimizer", "fused_head")
    compile_with("eager")
    monkeypatch.setattr(compiling, "eager_step", step)
    found = run(tmp_path / "fast", text, train__precision="bf16")
    assert_fell_back(found, expected, capsys, "fused_head", reason)


def without_slope(outputs, targets, vocabulary, scale, transform, step=compiling.eager_step):
    loss, d_logits = step(transform(outputs), targets, vocabulary, scale, PLAIN)
    return loss, d_logits.to(outputs.dtype)


@pytest.mark.parametrize(("step", "sound"), [(compiling.eager_step, True), (without_slope, False)])
def test_the_heads_trial_has_logits_that_a_cap_bends(text, compile_with, monkeypatch, step, sound):
    recipe = tiny_recipe("unused", text, "gemma2", model__config__num_key_value_heads=1)
    job = open_job(recipe, Launch("single", 1, "cpu", "bf16"))
    compile_with("eager")
    monkeypatch.setattr(compiling, "eager_step", step)
    assert (Trial(job.spec, job.launch, [], CPU, 2, 16).fault("fused_head") is None) == sound


def test_on_cuda_the_head_is_fused_and_tuned_though_the_blocks_are_not_compiled(text, monkeypatch):
    settings = {"compile": False, "compile_mode": "max-autotune", "coordinate_descent_tuning": True}
    job = open_job(tiny_recipe("unused", text, train=settings), Launch("ddp", 8, "cuda", "bf16"))
    compiled = []
    monkeypatch.setattr(
        torch, "compile", lambda function, **keys: compiled.append((function, keys["options"]))
    )
    ModelBuilder(job.spec, job.launch.compute(job.recipe, CPU, job.fast_paths.used), resuming=False)

    [(function, options)] = compiled
    assert function is compiling.eager_step
    assert options["coordinate_descent_tuning"]
    assert not options["triton.cudagraphs"]


def test_the_heads_step_is_compiled_once_for_all_lengths(tmp_path, replies, take_paths, compile_with):
    graphs = []
    take_paths("fused_head")
    compile_with(lambda graph, _: graphs.append(graph) or graph)
    assert record_of(run(tmp_path, replies, train__precision="bf16"))["fallbacks"] == {}
    assert len(graphs) == 1


def flex_by_sdpa(query, key, value, block_mask, scale, enable_gqa, *, leaks):
    """Flex attention has no backward pass on a CPU."""
    rows, _, length, _ = query.shape
    mask = torch.nn.attention.flex_attention.create_mask(block_mask.mask_mod, rows, 1, length, length, "cpu")
    mask = torch.ones_like(mask).tril() if leaks else mask
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=enable_gqa
    )


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (partial(flex_by_sdpa, leaks=False), None),
        (partial(flex_by_sdpa, leaks=True), "differs"),
        (broken, "no kernel image"),
    ],
    ids=["sound", "leaks", "raises"],
)
def test_flex_attention_is_kept_only_if_sound(
    tmp_path, replies, take_paths, monkeypatch, capsys, kernel, reason
):
    expected, calls = run(tmp_path / "dense", replies, "llama", **WIDE), []
    take_paths("fused_optimizer", "flex_attention")
    monkeypatch.setattr(attention, "flex_attention", lambda *a, **k: calls.append(1) or kernel(*a, **k))
    found = run(tmp_path / "flex", replies, "llama", **WIDE)

    if reason:
        assert_fell_back(found, expected, capsys, "flex_attention", reason)
    else:
        assert (record_of(found)["fallbacks"], len(calls)) == ({}, 1 + 4 * 4 * 3)
        assert_same_run(found, expected)


@pytest.mark.parametrize("leaks", [False, True])
def test_rounding_that_flips_a_router_is_no_fault_but_a_leak_is(replies, take_paths, monkeypatch, leaks):
    def rounds_otherwise(*args, **kwargs):
        output = flex_by_sdpa(*args, **kwargs, leaks=leaks)
        last_bit = torch.randint(-1, 2, output.shape, generator=torch.Generator().manual_seed(0)) / 256
        return (output * (1 + last_bit)).to(output.dtype)

    take_paths("flex_attention")
    monkeypatch.setattr(attention, "flex_attention", rounds_otherwise)
    recipe = tiny_recipe(
        "unused",
        replies,
        "mixtral",
        model__config={"num_key_value_heads": 1, "intermediate_size": 32},
        **WIDE,
    )
    job = open_job(recipe, Launch("single", 1, "cpu", "bf16"))
    trial = Trial(job.spec, job.launch, [], CPU, 16, recipe.data.seq_len)
    assert bool(trial.fault("flex_attention")) == leaks

    monkeypatch.setattr(trials, "_NOISE_MARGIN", 0)
    assert trial.fault("flex_attention")  # so the router does flip


def test_a_fast_path_is_kept_if_only_its_plain_form_runs_out_of_memory(
    tmp_path, replies, take_paths, monkeypatch, capsys
):
    def dense(module, query, key, value, mask, stock=attention.sdpa_attention_forward, **options):
        if torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return stock(module, query, key, value, mask, **options)

    take_paths("flex_attention")
    monkeypatch.setattr(attention, "flex_attention", partial(flex_by_sdpa, leaks=False))
    monkeypatch.setattr(attention, "sdpa_attention_forward", dense)
    assert record_of(run(tmp_path, replies, "llama", **WIDE))["fallbacks"] == {}
    assert "warning: flex_attention: taken unchecked" in capsys.readouterr().err


def test_on_cuda_packed_rows_take_flex_attention(replies, text):
    def paths(data, **keys):
        return open_job(
            tiny_recipe("unused", data, "llama", **keys), Launch("ddp", 8, "cuda", "bf16")
        ).fast_paths.used

    assert "flex_attention" in paths(replies, **WIDE)
    assert "flex_attention" not in paths(replies) + paths(text, **WIDE)


def coupled_decay(*tensors, kernel=torch._fused_adam_, **keys):
    return kernel(*tensors, **keys)


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize(
    ("kernel", "reason"), [(broken, "no kernel image"), (coupled_decay, "update differs")]
)
def test_a_faulty_fused_optimizer_gives_way(tmp_path, text, monkeypatch, capsys, name, kernel, reason):
    expected = run(tmp_path / "fused", text, optim__name=name)
    monkeypatch.setattr(torch, "_fused_adamw_", kernel)
    run(tmp_path / "plain", text, optim__name=name, train__stop_at_step=2)
    assert_fell_back(
        run(tmp_path / "plain", text, optim__name=name), expected, capsys, "fused_optimizer", reason
    )


def test_a_kernel_that_fails_on_one_process_is_dropped_by_all(text, monkeypatch):
    from samestep.parallel.world import World

    recipe = tiny_recipe("unused", text, train__device="cpu")
    job = open_job(recipe, read_launch(recipe))
    monkeypatch.setattr(World, "gather", lambda self, mine: [mine, ("it failed on the other",)])
    assert job.fast_paths.checked(job.spec, job.launch, World(CPU), 2, 16).fallbacks == {
        "fused_optimizer": "it failed on the other"
    }


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
def test_gradients_add_up_under_graphs_that_reuse_their_memory(
    tmp_path, text, plain, take_paths, compile_with, monkeypatch
):
    """As with CUDA graphs, the nth backward call after a mark writes where the nth one before it did."""
    memory, calls = {}, [itertools.count()]

    def replayed(graph, _):
        def backward(*inputs):
            call, outputs = next(calls[0]), list(graph(*inputs))
            for index, output in enumerate(outputs):
                if output is not None:
                    kept = memory.setdefault(
                        (id(graph), call, index), output.detach().contiguous().numpy().copy()
                    )
                    outputs[index] = torch.from_numpy(kept).copy_(output)
            return outputs

        return backward

    take_paths("fused_optimizer", "compiled_blocks", "cuda_graphs")
    compile_with(aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=replayed))
    monkeypatch.setattr(
        torch.compiler, "cudagraph_mark_step_begin", lambda: calls.insert(0, itertools.count())
    )
    found = run(tmp_path, text, train__compile=True)

    assert record_of(found)["fallbacks"] == {}
    assert max(call for _, call, _ in memory) == 2  # each micro-batch was marked, and it has three blocks
    assert_same_run(found, plain)


def test_cuda_graphs_are_left_out_where_weights_move(text, monkeypatch, capsys):
    from samestep.parallel.world import World

    monkeypatch.setattr(Trial, "fault", lambda self, path: None)
    monkeypatch.setattr("samestep.training.fast_paths.has_compiler", lambda _: True)
    recipe = tiny_recipe("unused", text, train={"compile": True, "compile_mode": "reduce-overhead"})
    jobs = (open_job(recipe, Launch(name, 8, "cuda", "bf16")) for name in ("ddp", "fsdp"))
    ddp, fsdp = (job.fast_paths.checked(job.spec, job.launch, World(CPU), 2, 16) for job in jobs)

    assert ddp.used == [*fsdp.used, "cuda_graphs"]
    assert "compiled_blocks" in fsdp.used
    assert "warning: cuda_graphs: they need one process or DDP" in capsys.readouterr().err


def test_only_training_may_take_cudnns_attention(tmp_path, text, monkeypatch):
    torch.backends.cuda.enable_cudnn_sdp(True)  # tests that score on several threads may have left it off
    seen, sdpa = set(), torch.nn.functional.scaled_dot_product_attention

    def watched(*args, **kwargs):
        seen.add((torch.is_grad_enabled(), torch.backends.cuda.cudnn_sdp_enabled()))
        return sdpa(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    found = run(tmp_path, text, samples={"prompts": "the", "max_new_tokens": 3})
    "".join(generate(found, "the", max_new_tokens=3))
    assert seen == {(True, True), (False, False)}
