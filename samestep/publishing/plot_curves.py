"""From lines of metrics to curves that can be read at any length."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

TREND_POINTS = 200
MIN_POINTS_TO_SMOOTH = 100
MAX_DRAWN_POINTS = 2000


@dataclass(frozen=True)
class Curve:
    x: Floats
    y: Floats

    def __len__(self) -> int:
        return len(self.x)


def curve(lines: Iterable[dict[str, Any]], x_key: str, y_key: str) -> Curve:
    """The finite values of one metric. Nulls, and lines without it, are left out."""
    pairs = [(line.get(x_key), line[y_key]) for line in lines if y_key in line]
    points = np.array(pairs, dtype=np.float64).reshape(-1, 2)
    x, y = points[np.isfinite(points).all(axis=1)].T
    return Curve(x, y)


def trend(raw: Curve) -> Curve:
    """A centred running median. It does not lag as a moving average does, and a spike does not drag it."""
    count = len(raw)
    reach = max(4, count // TREND_POINTS)
    centres = np.unique(np.linspace(0, count - 1, 3 * TREND_POINTS).round().astype(int))

    # The window narrows at the start, where the loss falls fast, and is one-sided at the end.
    reaches = np.minimum(reach, centres // 3)
    medians = [np.median(raw.y[at - near : at + near + 1]) for at, near in zip(centres, reaches, strict=True)]
    return Curve(raw.x[centres], np.array(medians))


def outline(raw: Curve) -> Curve:
    """Few enough points to draw quickly, with each stretch's lowest and highest, so no spike is lost."""
    if len(raw) <= MAX_DRAWN_POINTS:
        return raw
    stretches = np.array_split(np.arange(len(raw)), MAX_DRAWN_POINTS // 2)
    extremes = [stretch[pick(raw.y[stretch])] for stretch in stretches for pick in (np.argmin, np.argmax)]
    kept = np.unique([0, *extremes, len(raw) - 1])
    return Curve(raw.x[kept], raw.y[kept])


def ceiling(curves: Sequence[Curve]) -> float:
    """The top of a loss axis: a long run's first plunge and rare spikes must not flatten all the rest."""
    lowest = min(float(each.y.min()) for each in curves)
    usual = max(float(np.quantile(each.y[each.x >= 0.03 * each.x[-1]], 0.98)) for each in curves)
    return usual + 0.5 * (usual - lowest)
