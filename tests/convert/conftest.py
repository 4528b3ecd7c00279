import pytest
import torch
from transformers import AutoModelForCausalLM

from samestep.convert.importing import import_checkpoint


@pytest.fixture
def convert(tmp_path):
    """Saves a checkpoint as nanoGPT's out/ckpt.pt, and imports it."""

    def run(content, **options):
        (tmp_path / "out").mkdir(exist_ok=True)
        torch.save(content, tmp_path / "out" / "ckpt.pt")
        return import_checkpoint(tmp_path / "out" / "ckpt.pt", tmp_path / "stock", **options)

    return run


@pytest.fixture
def logits_gap():
    """The greatest difference between a model's logits and those of stock Transformers on a folder."""

    @torch.no_grad()
    def gap(model, folder):
        stock, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        ids = torch.randint(20, (2, 12), generator=torch.Generator().manual_seed(0))
        expected = model(ids)
        return (stock.float()(ids).logits - getattr(expected, "logits", expected)).abs().max().item()

    return gap
