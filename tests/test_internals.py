"""Other libraries' private names: each library's are in one file, and each is tried here.

DeepSpeed's exist only on a running engine, so tests/parallel/test_layouts.py is their test.
"""

import ast

import pytest
import tiktoken
import torch

from samestep.data.tokenizers.tiktoken_internals import parts_of
from samestep.model import torch_internals as internals
from samestep.parallel.accelerate_internals import fresh_accelerator
from tests.launching import ROOT


def private_names(tree):
    """Those that the module uses but does not define."""
    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "cls") | ast.Call(func=ast.Name(id="super"))):
                names = []
            case ast.Attribute(attr=name):
                names = [name]
            case ast.ImportFrom(module=module, names=aliases) if not module.startswith("samestep"):
                names = [*module.split("."), *(alias.name for alias in aliases)]
            case _:
                names = []
        public = {"_asdict", "_fields", "_replace", "_exit", "_current_frames", *own}  # documented by Python
        yield from (n for n in names if n.startswith("_") and not n.endswith("__") and n not in public)


def test_private_names_are_used_only_in_the_adapters():
    found = {path: set(private_names(ast.parse(path.read_bytes()))) for path in ROOT.glob("samestep/**/*.py")}
    assert "_foreach_norm" in found[ROOT / "samestep/model/torch_internals.py"]
    assert {path.name: names for path, names in found.items() if names and "internals" not in path.name} == {}


def test_torchs_still_do_what_is_asked_of_them(tmp_path, monkeypatch):
    tensors = [torch.tensor([3.0, 4.0])]
    internals.foreach_mul_(tensors, 4)
    internals.foreach_lerp_(tensors, [torch.zeros(2)], 0.5)
    assert internals.foreach_norm(tensors)[0] == 10
    internals.foreach_zero_(tensors)
    assert not tensors[0].any()
    assert (internals.is_view(tensors[0][:1]), internals.is_view(tensors[0])) == (True, False)

    blocks = torch.nn.ModuleList(torch.nn.Identity() for _ in range(3))
    internals.drop_child(blocks, 1)
    assert list(dict(blocks.named_children())) == ["0", "2"]

    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    assert internals.extension_folder("op") == tmp_path / "op"
    assert internals.has_compiler("cpu")
    assert torch.cuda.is_available() or not internals.has_compiler("cuda")
    assert internals.compile_options("reduce-overhead") == {"triton.cudagraphs": True}
    assert callable(torch.distributed.distributed_c10d._abort_process_group)  # it needs NCCL to run

    internals.mark_length_dynamic(tensors[0])
    with internals.dynamo_settings(), pytest.raises(internals.dynamo_errors()[1]):
        torch.compile(lambda x: torch._dynamo.graph_break(), fullgraph=True, backend="eager")(tensors[0])


def test_accelerates_state_is_reset():
    from accelerate.state import AcceleratorState

    with fresh_accelerator("cpu", 1) as first:
        pass
    assert not AcceleratorState._shared_state
    with fresh_accelerator("cpu", 1):
        assert first.num_processes == 1


def test_tiktokens_give_an_encodings_parts():
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={"<s>": 256})
    assert parts_of(encoding) == (".", ranks, {"<s>": 256})
