"""Tokenize documents into a folder of shards. The same command continues one that was stopped."""

import argparse
import shlex
from decimal import Decimal

from samestep.cli._arguments import keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_documents(parser)
    add = parser.add_argument
    add("--tokenizer", default="gpt2", metavar="T", help="as the recipe key (default: gpt2)")
    add("--encoding", help="of text, JSON and CSV files, such as cp1251 (default: guessed)")
    add("--val-tokens", type=count, default=0, metavar="N", help="make the first N tokens validation shards")
    add("--shard-tokens", type=count, metavar="N", help="tokens in a shard (default: 1e8)")
    add("--workers", type=int, metavar="N", help="cores to read and tokenize on (default: all)")


def add_documents(parser: argparse.ArgumentParser) -> None:
    """The arguments of a command that makes a folder from documents."""
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a file, folder or glob, or hub:ORG/NAME")
    add("--out", required=True, metavar="DIR", help="the folder to write")
    add("--field", help="the field of each record that holds the text (default: text)")
    add("--name", help="a Hub data set's configuration")
    add("--split", help="a Hub data set's split (default: train)")
    add("--revision", help="a Hub data set's branch, tag or commit")


def count(word: str) -> int:
    """A whole number, which may be written as 1e8."""
    if not float(word).is_integer():
        raise ValueError(word)
    return int(Decimal(word))


def run(args: argparse.Namespace) -> None:
    from samestep.console import say
    from samestep.data.prepare import prepare

    done = prepare(**keywords(args))
    say(
        f"{done.folder}: {done.train_tokens:,} training and {done.val_tokens:,} validation tokens "
        f"(documents: {done.documents:,}, shards: {done.shards:,})"
    )
    say(f"To train on them, set {shlex.quote(f'data.train={done.folder}')}")
