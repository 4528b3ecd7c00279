"""Train a SentencePiece tokenizer on a corpus, for a model that starts from scratch."""

import argparse
import shlex

from samestep.cli._arguments import keywords
from samestep.cli.prepare import add_documents, count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_documents(parser)
    add = parser.add_argument
    add("--vocab-size", type=count, metavar="N", help="pieces, 256 bytes included (default: 32000)")
    add("--algorithm", choices=["bpe", "unigram"], help="how pieces are chosen (default: bpe)")
    add("--documents", type=count, metavar="N", help="read only the first N documents")
    add("--sample-chars", type=count, metavar="N", help="train on a random N characters (default: 1e8)")


def run(args: argparse.Namespace) -> None:
    from samestep.console import say
    from samestep.data.tokenizers.training import train_tokenizer

    folder = train_tokenizer(**keywords(args))
    say(f"To train with it, set {shlex.quote(f'tokenizer={folder}')}")
