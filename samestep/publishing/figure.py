"""Lines of metrics, as curves that can be read at any length. Without pyplot, so there is no window."""

import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps, style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from numpy.typing import NDArray

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#dc2626", "#0891b2", "#ca8a04", "#db2777")
DASHES = ("-", "--", ":", "-.")
MARKERS = "os^Dv<>P"
INK, FAINT = "#374151", "#e5e7eb"
MAX_MARKERS = 40
NOISY = ("loss", "grad_norm")
TREND_POINTS = 200
MIN_POINTS_TO_SMOOTH = 100
MAX_DRAWN_POINTS = 2000

Runs = Mapping[str, list[dict[str, Any]]]  # each run's lines of metrics, by its name


@dataclass(frozen=True)
class Panel:
    title: str
    metrics: dict[str, str]  # key in the metrics -> name in the legend
    is_loss: bool = False


@dataclass(frozen=True)
class Curve:
    x: NDArray[np.float64]
    y: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.x)


def render(runs: Runs, x_key: str, kind: str) -> bytes:
    """A picture file's content. The colours are for a white page, whatever the user's matplotlibrc says."""
    picture = io.BytesIO()
    with style.context("default"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        draw(runs, x_key).savefig(picture, format=kind)
    return picture.getvalue()


def draw(runs: Runs, x_key: str) -> Figure:
    """The panels that have data: the loss on top, the others in rows below."""
    keys = list(dict.fromkeys(key for lines in runs.values() for line in lines for key in line))
    loss, *others = _panels(keys)
    drawn = [key for panel in (loss, *others) for key in panel.metrics]
    curves = {key: [curve(lines, x_key, key) for lines in runs.values()] for key in drawn}
    curves = {key: each for key, each in curves.items() if any(each)}
    panels = [loss, *(panel for panel in others if panel.metrics.keys() & curves.keys())]

    figure = _figure(len(panels))
    colours: Sequence[Any] = COLOURS
    if len(runs) > len(COLOURS):
        colours = list(colormaps["turbo"](np.linspace(0.05, 0.95, len(runs))))
    end = max((float(one.x.max()) for each in curves.values() for one in each if one), default=0.0)
    long = any(len(one) >= MIN_POINTS_TO_SMOOTH for one in curves.get("loss", []))
    for axes, panel in zip(figure.axes, panels, strict=True):
        if own := {key: curves[key] for key in panel.metrics if key in curves}:
            _draw_panel(axes, panel, own, colours)
            _scale(axes, panel, [one for each in own.values() for one in each if one], long=long)
        else:
            axes.text(0.5, 0.5, "no steps yet", color=INK, ha="center", transform=axes.transAxes)
        _style(axes, panel.title, x_key, end)

    if len(runs) == 1:
        figure.suptitle(next(iter(runs)), color=INK, fontweight="bold", parse_math=False)
    else:
        handles = [Line2D([], [], color=colour, linewidth=3) for colour in colours[: len(runs)]]
        columns = max(1, min(5, 110 // (8 + max(map(len, runs)))))
        _legend(figure, handles, list(runs), loc="outside upper center", ncols=columns)
    return figure


def _panels(keys: Sequence[str]) -> list[Panel]:
    sources = {key: key.partition("/")[2] for key in keys if key.startswith("val_loss/")}
    hellaswag = {"hellaswag/acc_norm": "acc_norm", "hellaswag/harness_acc_norm": "harness_acc_norm"}
    validation = "val_dpo_loss" if "val_dpo_loss" in keys else "val_loss"
    return [
        Panel("Loss", {"loss": "training", validation: "validation"}, is_loss=True),
        Panel("Validation loss by source", sources, is_loss=True),
        Panel("HellaSwag accuracy", hellaswag),
        Panel("Learning rate", {"lr": ""}),
        Panel("Gradient norm", {"grad_norm": ""}),
    ]


def _figure(panels: int) -> Figure:
    columns = 2 if panels == 5 else max(1, panels - 1)
    heights = [3.8, *[2.4] * ((panels - 1) // columns)]
    figure = Figure(figsize=(10, sum(heights) + 0.4), dpi=140, layout="constrained", facecolor="white")

    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights, hspace=0.06, wspace=0.05)
    figure.add_subplot(grid[0, :])
    for index in range(panels - 1):
        figure.add_subplot(grid[1 + index // columns, index % columns])
    return figure


def _draw_panel(axes: Axes, panel: Panel, curves: dict[str, list[Curve]], colours: Sequence[Any]) -> None:
    """One run's metrics differ by colour. Overlaid, the colour is the run's and metrics differ by line."""
    handles, labels = [], []
    for key, each in curves.items():
        index, overlaid = list(panel.metrics).index(key), len(each) > 1
        every_step = key in ("loss", "lr", "grad_norm")
        look: dict[str, Any] = {
            "color": INK if overlaid else COLOURS[index % len(COLOURS)],
            "linestyle": DASHES[index % len(DASHES)] if overlaid else "-",
            "marker": None if every_step else MARKERS[index % len(MARKERS)] if overlaid else "o",
            "markersize": 4,
            "linewidth": 1.6,
        }
        for one, colour in zip(each, colours, strict=False):
            _draw_curve(axes, one, look | {"color": colour} if overlaid else look, noisy=key in NOISY)

        last = f"  {each[0].y[-1]:{'.3f' if panel.is_loss else '.1%'}}" if not overlaid else ""
        handles.append(Line2D([], [], **look))
        labels.append(panel.metrics[key] + last)

    if any(panel.metrics.values()):
        _legend(axes, handles, labels, loc="best", ncols=1 + len(labels) // 7, fontsize=9)


def _draw_curve(axes: Axes, raw: Curve, look: dict[str, Any], *, noisy: bool) -> None:
    shown = outline(raw)
    if noisy and len(raw) >= MIN_POINTS_TO_SMOOTH:
        axes.plot(shown.x, shown.y, color=look["color"], alpha=0.22, linewidth=0.7, zorder=1.6)
        shown = trend(raw)

    marker = None if len(raw) > MAX_MARKERS else look["marker"] or ("." if len(raw) < 10 else None)
    look = look | {"marker": marker}
    axes.plot(shown.x, shown.y, **look)


def _scale(axes: Axes, panel: Panel, curves: Sequence[Curve], *, long: bool) -> None:
    values = np.concatenate([one.y for one in curves])
    lowest, highest = float(values.min()), float(values.max())

    if panel.is_loss:
        if long and lowest < (top := ceiling(curves)) < highest:
            axes.set_ylim(lowest - 0.05 * (top - lowest), top)
    elif "grad_norm" in panel.metrics and 0 < 10 * lowest < highest:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if highest < 300 * lowest else (1,), numticks=7))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    elif "hellaswag/acc_norm" in panel.metrics:
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:.3g}%"))
    else:
        axes.set_ylim(0, 1.05 * highest or 1)
        if "lr" in panel.metrics:
            axes.yaxis.set_major_formatter(FuncFormatter(_scientific))


def _scientific(value: float, _position: int) -> str:
    text = np.format_float_scientific(value, precision=2, trim="-", exp_digits=1)
    return text.replace(".e", "e") if value else "0"


def _style(axes: Axes, title: str, x_key: str, end: float) -> None:
    axes.set_title(title, loc="left", color=INK, fontsize=11, fontweight="bold")
    axes.grid(color=FAINT, linewidth=0.8)
    axes.tick_params(which="both", colors=INK, labelsize=9, length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color("#9ca3af")
    axes.ticklabel_format(axis="x", useOffset=False)

    end = end or 1.0
    axes.set_xlim(-0.015 * end, 1.015 * end)
    if x_key == "train_time":
        label = f"{_time_axis(axes, end)} of training"
    else:
        label = x_key
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 2.5, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(FuncFormatter(_count))
    axes.set_xlabel(label, color=INK, fontsize=9)


def _count(value: float, _position: int) -> str:
    return EngFormatter(sep="").format_eng(value).replace("G", "B")


def _time_axis(axes: Axes, end: float) -> str:
    """Put ticks at round numbers of a unit that suits the length, and return its name."""
    units = [("days", 86_400), ("hours", 3600), ("minutes", 60)]
    name, seconds = next(((name, size) for name, size in units if end >= 3 * size), ("seconds", 1))
    ticks = [
        tick
        for tick in MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(0, end / seconds)
        if tick * seconds <= 1.015 * end
    ]
    axes.set_xticks([tick * seconds for tick in ticks], [f"{tick:g}" for tick in ticks])
    return name


def _legend(owner: Axes | Figure, handles: Sequence[Line2D], labels: Sequence[str], **options: Any) -> None:
    legend = owner.legend(handles, labels, labelcolor=INK, edgecolor="none", **options)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a name may hold dollar signs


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
