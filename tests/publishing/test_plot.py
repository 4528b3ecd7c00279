import json
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pytest
from PIL import Image

from samestep import InputError
from samestep.cli import main
from samestep.publishing import figure as plot_figure
from samestep.publishing.figure import Curve, outline, trend
from samestep.publishing.plot import plot


def lines(steps, **evaluated):
    made = [{"step": step, "tokens": 64 * step, "train_time": 30.0 * step} for step in range(steps + 1)]
    for step, line in enumerate(made):
        if step:
            line |= {"loss": 2 + 8 / step, "lr": 1e-3 / step, "grad_norm": 1 + 1 / step}
        if step % 10 == 0:
            line |= {"val_loss": 3 + 8 / (step + 1), **evaluated}
    return made


def write_run(name, metrics, tail=""):
    path = Path(name)
    path.mkdir(parents=True)
    (path / "run.json").write_text('{"format_version": 1}')
    (path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in metrics) + tail)
    return path


@pytest.fixture(autouse=True)
def figures(tmp_path, monkeypatch):
    """The figures behind the pictures that a test makes."""
    drawn, draw = [], plot_figure.draw
    monkeypatch.setattr(plot_figure, "draw", lambda *args: drawn.append(draw(*args)) or drawn[-1])
    monkeypatch.chdir(tmp_path)
    return drawn


def panels(figure):
    return {
        axes.get_title("left"): [line.get_xydata().tolist() for line in axes.lines if len(line.get_xdata())]
        for axes in figure.axes
    }


def points(metrics, x, y):
    return [[line[x], line[y]] for line in metrics if line.get(y) is not None]


@pytest.mark.parametrize(("x", "key"), [("step", "step"), ("tokens", "tokens"), ("time", "train_time")])
def test_each_panel_draws_the_run_s_numbers(figures, capsys, x, key):
    metrics = lines(30, **{"hellaswag/acc_norm": 0.3, "val_loss/web": 4.0})
    run = write_run("run", metrics)

    assert main(["plot", "run", "--x", x]) == 0
    assert capsys.readouterr().out == f"{run / 'loss.png'}\n"
    assert Image.open(run / "loss.png").format == "PNG"
    assert panels(figures[0]) == {
        "Loss": [points(metrics, key, "loss"), points(metrics, key, "val_loss")],
        "Validation loss by source": [points(metrics, key, "val_loss/web")],
        "HellaSwag accuracy": [points(metrics, key, "hellaswag/acc_norm")],
        "Learning rate": [points(metrics, key, "lr")],
        "Gradient norm": [points(metrics, key, "grad_norm")],
    }


def test_a_live_run_s_half_line_and_skipped_step_are_left_out(figures):
    metrics = lines(5)
    metrics[3] |= {"loss": None, "grad_norm": None}
    plot(write_run("run", metrics, tail='{"step": 6, "loss": 1'))

    assert [step for step, _ in panels(figures[0])["Loss"][0]] == [1, 2, 4, 5]


@pytest.mark.parametrize("metrics", [[], lines(0), [{"step": 1, "loss": 0.0, "lr": 0.0, "grad_norm": 0.0}]])
@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_a_run_that_has_barely_begun_is_drawn(metrics):
    assert plot(write_run("run", metrics)).stat().st_size


def test_overlaid_runs_have_a_colour_each_and_names_that_tell_them_apart(figures):
    names = ["a/run", "b/run", "_$\\lr$"]
    runs = [write_run(name, lines(10 * (index + 1))) for index, name in enumerate(names)]

    assert plot([*runs, runs[0].absolute()]) == Path("runs.png")
    (legend,) = figures[0].legends
    rates = figures[0].axes[1].lines
    assert [text.get_text() for text in legend.get_texts()] == names
    assert [line.get_color() for line in rates] == [line.get_color() for line in legend.get_lines()]
    assert len({line.get_color() for line in rates}) == 3
    assert [line.get_xdata()[-1] for line in rates] == [10, 20, 30]


def test_a_name_that_the_font_lacks_brings_no_warning(recwarn):
    plot(write_run("实验-प्रयोग", lines(3)))
    assert not [warning for warning in recwarn if warning.category is UserWarning]


def test_the_user_s_matplotlib_settings_neither_change_the_picture_nor_are_changed():
    run = write_run("run", lines(3))
    usual = plot(run).read_bytes()

    with mpl.rc_context({"axes.facecolor": "black", "text.usetex": True}):
        assert plot(run).read_bytes() == usual
        assert mpl.rcParams["text.usetex"]


def test_a_long_run_s_first_plunge_does_not_flatten_the_rest(figures):
    plot(write_run("run", lines(5000)))

    bottom, top = figures[0].axes[0].get_ylim()
    assert bottom < 2 < 3.05 < top < 5


def test_nor_does_it_flatten_the_few_evaluations_of_each_source(figures):
    metrics = lines(200)
    for step, loss in [(0, 11.0), (100, 3.4), (200, 3.0)]:
        metrics[step]["val_loss/web"] = loss
    plot(write_run("run", metrics))

    bottom, top = figures[0].axes[1].get_ylim()
    assert bottom < 3 < 3.4 < top < 4


def test_a_thinned_curve_keeps_every_spike_and_its_trend_ignores_them():
    x = np.arange(100_000.0)
    y = 5 - x / 50_000
    y[[777, 54_321]] = [50, -50]

    thinned, smooth = outline(Curve(x, y)), trend(Curve(x, y))
    assert len(thinned) < 2100
    assert {0, 777, 54_321, 99_999} <= set(thinned.x)
    np.testing.assert_allclose(smooth.y, 5 - smooth.x / 50_000, atol=0.01)


@pytest.mark.parametrize(
    ("name", "magic"), [("a.SVG", b"<?xml"), ("b/a.pdf", b"%PDF"), ("a.jpg", b"\xff\xd8")]
)
def test_the_suffix_chooses_the_format(name, magic):
    assert plot(write_run("run", []), name).read_bytes().startswith(magic)


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        ("absent", {}, "absent is no folder"),
        (".", {}, "holds no run.json"),
        ([], {}, "nothing to plot"),
        ("run", {"x": "epoch"}, "should be step, tokens or time"),
        ("run", {"out": "run/metrics.jsonl"}, "is no picture's name"),
        ("run", {"out": "run/run.json/a.png"}, "cannot write in"),
    ],
)
def test_bad_input_is_refused(runs, options, message):
    write_run("run", lines(1))
    with pytest.raises(InputError, match=message):
        plot(runs, **options)
