import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from samestep.model.flops import flops_per_token
from tests.model.stock import stock_model


@pytest.mark.parametrize(("arch", "keys"), [("llama", {}), ("lfm2", {"full_attn_idxs": [1]})])
def test_the_count_is_torchs_own(arch, keys):
    model, ids = stock_model(arch, num_hidden_layers=3, **keys), torch.zeros(1, 24, dtype=torch.long)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(ids, use_cache=False).logits.sum().backward()

    counts = counter.get_flop_counts()["Global"]
    matmuls = counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm]
    assert 24 * flops_per_token(model, 24) == pytest.approx(matmuls, rel=1e-3)
