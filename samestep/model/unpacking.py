"""Packed examples as rows of their own, for a model that cannot keep them apart in one row."""

from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from samestep.data.rows import IGNORE
from samestep.model.inputs import Inputs

# Examples of like length share a call, so that little is padding. The number of calls is always the same,
# since under FSDP and ZeRO-3 each one is a round of collectives.
CALLS = 3
_WIDTH_MULTIPLE = 8


@dataclass(frozen=True)
class _Padded(Inputs):
    """Rows of one example each. They have no positions by which to tell the padding."""

    own: Tensor | None = None  # [rows, length]

    def real(self) -> Tensor:
        return super().real() if self.own is None else super().real() & self.own


def unpack(batch: Inputs, *, pads: bool = True) -> tuple[list[Inputs], Inputs]:
    """Batches whose rows are one example each, padded at the end; and `batch`, its targets in their order.

    Without `pads`, there is a batch for each length.
    """
    device, length = batch.input_ids.device, batch.input_ids.shape[1]
    here = batch.to(torch.device("cpu"))
    ids, places = here.input_ids.flatten(), torch.arange(here.input_ids.numel())
    targets = torch.full_like(ids, IGNORE)
    targets[places if here.chosen is None else here.chosen] = here.targets

    kept, examples = here.unpadded().flatten(), here.examples().flatten()
    lengths = examples[kept].unique_consecutive(return_counts=True)[1]
    starts = places[kept][lengths.cumsum(0) - lengths]
    lengths, order = lengths.sort(stable=True)
    starts = starts[order]

    parts: list[Inputs] = []
    chosen = []
    cuts = (
        _cuts(lengths) if pads else [0, *lengths.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()]
    )
    multiple = _WIDTH_MULTIPLE if pads else 1
    for first, end in pairwise(cuts):
        if first == end:  # a call with nothing to do
            sources = places[None, : min(_WIDTH_MULTIPLE, length)]
            own = torch.zeros_like(sources, dtype=torch.bool)
        else:
            width = min(multiple * -(-int(lengths[end - 1]) // multiple), length)
            own = places[:width] < lengths[first:end, None]
            sources = starts[first:end, None] + places[:width] * own

        wanted = targets[sources].where(own, IGNORE)
        parts.append(replace(_Padded.of(ids[sources], wanted), own=own).to(device))
        chosen.append(sources[wanted != IGNORE])

    everywhere = torch.cat(chosen)
    return parts, replace(batch, targets=targets[everywhere].to(device), chosen=everywhere.to(device))


def _cuts(lengths: Tensor) -> list[int]:
    """Where to cut sorted lengths into `CALLS` runs, with the fewest tokens once each run is padded."""
    widths, counts = lengths.unique_consecutive(return_counts=True)
    ends, widths = (torch.cat([counts.new_zeros(1), column]) for column in (counts.cumsum(0), widths))
    rows = ends[None] - ends[:, None]  # [from, to]
    costs = (rows * widths).double().where(rows >= 0, torch.inf)

    best, origins = costs[0], []
    for _ in range(CALLS - 1):
        best, origin = (best[:, None] + costs).min(0)
        origins.append(origin)

    path = [len(ends) - 1]
    for origin in reversed(origins):
        path.append(int(origin[path[-1]]))
    return ends[[0, *reversed(path)]].tolist()
