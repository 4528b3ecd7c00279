"""Draw the curves of a run, live or finished, or of several overlaid."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder")
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="the picture: .png, .svg, .pdf or .jpg (default: one run's loss.png; runs.png for several)",
    )
    parser.add_argument(
        "--x",
        choices=["step", "tokens", "time"],
        default="step",
        help="the horizontal axis; time is time spent training (default: step)",
    )


def run(args: argparse.Namespace) -> None:
    from samestep.publishing.plot import plot

    print(plot(args.runs, args.out, x=args.x))
