"""Download Tiny Shakespeare (1 MB) and prepare it, in the cache, for the Shakespeare recipes."""

import argparse
import sys

from samestep import InputError, load_recipe
from samestep.cli import REFUSED
from samestep.console import quiet_libraries, say
from samestep.data.corpus import open_corpus


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="data/tinyshakespeare.txt", help="the file (default: %(default)s)")
    parser.add_argument("--tokenizer", default="chars", help="chars (the default), gpt2, or any other")
    args = parser.parse_args()

    quiet_libraries()
    data = {"train": [{"path": args.out, "fetch": "tiny-shakespeare"}], "val_fraction": 0.1}
    try:
        corpus = open_corpus(load_recipe({"tokenizer": args.tokenizer, "data": data}))
    except InputError as error:
        say(f"error: {error}")
        return REFUSED

    say("\n".join(corpus.notes))
    return 0


if __name__ == "__main__":
    sys.exit(main())
