"""A recipe, opened and checked: everything that can be refused before the processes meet."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch

from samestep.config import Recipe
from samestep.config.training import Init
from samestep.console import warn
from samestep.data.corpus import Corpus, open_corpus
from samestep.data.tokenizers import warn_if_overruled
from samestep.errors import InputError
from samestep.evaluation.during_training import Evaluator
from samestep.model.anatomy import context_of, has_experts
from samestep.model.attention import suits_flex
from samestep.model.building import Compute, FastPath, ModelBuilder
from samestep.model.compiling import asks_for_cuda_graphs
from samestep.model.configuration import model_config, require_known_keys, without_dropout
from samestep.model.flops import flops_per_token
from samestep.model.pretrained import Pretrained
from samestep.model.soundness import sees_later_tokens
from samestep.model.spec import ModelSpec
from samestep.optim.groups import parameter_groups
from samestep.parallel.launch import DTYPES, Launch

DEFAULT_STEPS = 1000
# The arithmetic, for each process, that repays compiling: some minutes of it on either kind of device.
WORTH_COMPILING_FLOPS = {"cuda": 2e16, "cpu": 2e14}


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    launch: Launch
    corpus: Corpus
    spec: ModelSpec
    evaluator: Evaluator
    steps: int
    fallbacks: Mapping[FastPath, str] = field(default_factory=dict)  # the fast paths not taken, and why

    @property
    def epochs(self) -> float:
        return self.epochs_after(self.steps)

    def epochs_after(self, steps: int) -> float:
        return steps * self.recipe.rows_per_step / self.corpus.train.rows_per_epoch

    @property
    def frozen_dtype(self) -> torch.dtype:
        return DTYPES.get(self.recipe.tuning.frozen_precision, self.launch.dtype)

    @property
    def context(self) -> int | None:
        """The most positions that evaluation may use. From scratch, later ones were never trained."""
        return context_of(self.spec.config) if self.spec.pretrained else self.recipe.data.seq_len

    @property
    def compiled(self) -> bool:
        launch, settings = self.launch, self.recipe.train
        if "compiled_blocks" in self.fallbacks:
            return False
        if settings.compile != "auto":
            return settings.compile
        changing_shapes = self.spec.unpacks or has_experts(self.spec.meta_model)
        if changing_shapes or not launch.compiles_well:
            return False
        flops = flops_per_token(self.spec.meta_model, self.recipe.data.seq_len) * settings.batch_tokens
        worthwhile = flops * self.steps / launch.processes > WORTH_COMPILING_FLOPS[launch.device_type]
        planned = launch.device_type == "cuda" and not torch.cuda.is_available()  # for another machine's GPUs
        return worthwhile and (planned or _has_compiler(launch.device_type))

    @property
    def fast_paths(self) -> list[FastPath]:
        """Those in use. Each may build on the ones before it."""
        on_cuda, compiled = self.launch.device_type == "cuda", self.compiled
        packs = self.corpus.packed and not self.spec.unpacks
        wanted: dict[FastPath, bool] = {
            "fused_optimizer": True,
            "fused_head": on_cuda or (compiled and self.launch.precision != "fp32"),
            "flex_attention": on_cuda and packs and suits_flex(self.spec.meta_model),
            "compiled_blocks": compiled,
            "cuda_graphs": on_cuda and compiled and asks_for_cuda_graphs(self.recipe.train),
        }
        return [path for path, used in wanted.items() if used and path not in self.fallbacks]

    def builder(
        self, device: torch.device, *, resuming: bool = False, fast_paths: Collection[FastPath] | None = None
    ) -> ModelBuilder:
        paths = frozenset(self.fast_paths if fast_paths is None else fast_paths)
        compute = Compute(device, self.launch.dtype, self.frozen_dtype, paths, self.launch.gathers_weights)
        return ModelBuilder(self.spec, compute, resuming=resuming)


def open_job(recipe: Recipe, launch: Launch) -> Job:
    """Prepares data if need be, so no process group may be waiting. No weights are read yet."""
    model = recipe.model
    if model.pretrained and model.init != Init():
        raise InputError("model.init: a pretrained model is not initialised. Set model.init=null.")
    if recipe.tuning.frozen_precision not in ("auto", "fp32", launch.precision):
        raise InputError(
            f"tuning.frozen_precision: {recipe.tuning.frozen_precision} needs the same train.precision, "
            f"which is {launch.precision}."
        )

    pretrained = Pretrained(model.pretrained, model.revision) if model.pretrained else None
    require_known_keys(recipe, pretrained)  # a typing error should not have to wait for the data
    corpus = open_corpus(recipe)
    spec = ModelSpec(recipe, model_config(recipe, corpus.tokenizer, pretrained), pretrained)
    _require_trainable(spec)
    _require_same_layers(spec, launch)
    parameter_groups(spec.meta_model, recipe.optim)
    warn_if_overruled(corpus.tokenizer, spec.config)
    _warn_of_dropped(spec)
    return Job(recipe, launch, corpus, spec, Evaluator(recipe, corpus), _steps(recipe, corpus))


def require_compiler(job: Job) -> None:
    if job.compiled and not _has_compiler(job.launch.device_type):
        needs = "Triton and a GPU that it supports" if job.launch.device_type == "cuda" else "a C++ compiler"
        raise InputError(f"train.compile: needs {needs}. Set train.compile=false.")


def _require_trainable(spec: ModelSpec) -> None:
    kind, behaviour = spec.config.model_type, spec.behaviour
    if spec.recipe.model.init.zero_output_projections:
        if not behaviour.starts_as_identity:
            raise InputError(
                f"model.init.zero_output_projections: would not make each block of this {kind} start as the "
                "identity. Set it to false."
            )
        if not behaviour.causal:
            raise sees_later_tokens(kind)
    if spec.unpacks and spec.recipe.parallel.pipeline_stages > 1:
        raise InputError(
            f"parallel.pipeline_stages: this {kind} cannot keep packed examples apart, as a pipeline needs. "
            "Use ZeRO-3 or FSDP."
        )
    if not spec.trained_shapes:
        example = min(behaviour.idle)
        raise InputError(
            f"tuning: text gives no gradient to any of the parameters chosen in this {kind}, such as "
            f"{example}. Choose others."
        )


def _require_same_layers(spec: ModelSpec, launch: Launch) -> None:
    """Shards are reduced layer by layer, so processes that skipped different layers would mix them up."""
    if launch.sharded and any(getattr(module, "layerdrop", 0) for module in spec.meta_model.modules()):
        keys = [key for key in without_dropout(spec.config) if "layerdrop" in key] or ["layerdrop"]
        raise InputError(
            f"model.config.{keys[0]}: each process would drop other layers, which {launch.name} cannot "
            "take. Set it to 0, or use DDP."
        )


def _warn_of_dropped(spec: ModelSpec) -> None:
    """No refusal, since a model that is cut short is a fair way to try a layout."""
    if dropped := spec.dropped():
        more = f" and {len(dropped) - 3} more tensors" if len(dropped) > 3 else ""
        warn(
            f"model.config drops {', '.join(dropped[:3])}{more} from {spec.recipe.model.pretrained}, so "
            "the run does not start from that model as it was trained."
        )


def _steps(recipe: Recipe, corpus: Corpus) -> int:
    length = recipe.train
    if length.tokens:
        return math.ceil(length.tokens / length.batch_tokens)
    if length.epochs:
        return max(math.ceil(round(length.epochs * corpus.train.rows_per_epoch / recipe.rows_per_step, 9)), 1)
    return length.steps or DEFAULT_STEPS


def _has_compiler(device_type: str) -> bool:
    if device_type == "cuda":
        from torch.utils._triton import has_triton

        return has_triton()

    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        return bool(get_cpp_compiler())
    except RuntimeError:
        return False
