"""Download Open-Llama's seven instruction sets, for the open-llama-7b-instruct recipe.

Each becomes part-NAME-0.jsonl.zst, with its records as they were. A set that is there already is skipped, so
run it again to continue after a stop. Each set has its own licence: see its page on the Hub.
"""

import argparse
import json
import sys
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import zstandard

from samestep.cli import REFUSED
from samestep.console import quiet_libraries, say
from samestep.data.reading import MalformedRecord, find_files, read_records
from samestep.errors import InputError, first_line
from samestep.files import remove, replacing, require_writable


class HubSet(NamedTuple):
    repo: str
    files: tuple[str, ...] = ("*.json", "*.jsonl", "*.csv", "*.parquet")
    revision: str | None = None


SETS = {
    # Its main branch is a loading script, which `datasets` no longer runs. This is the Hub's own conversion.
    "self_instruct": HubSet("yizhongw/self_instruct", ("self_instruct/*.parquet",), "refs/convert/parquet"),
    "belle_1M": HubSet("BelleGroup/train_1M_CN"),
    "belle_0.5M": HubSet("BelleGroup/train_0.5M_CN"),
    "belle_school_math_0.25M": HubSet("BelleGroup/school_math_0.25M"),
    "belle_multiturn_chat_0.8M": HubSet("BelleGroup/multiturn_chat_0.8M"),
    "instruct_to_code": HubSet("Graverman/Instruct-to-Code"),
    "sharegpt_90K": HubSet("RyokoAI/ShareGPT52K", ("sg_90k_part*.json",)),
}


def fetch(name: str, out: Path) -> None:
    if there := sorted(out.glob(f"part-{name}-*.jsonl.zst")):
        say(f"{name}: {there[0]} is there already")
        return

    downloads = out / f".{name}.download"
    _download(SETS[name], downloads)

    count = 0
    skipped: list[MalformedRecord] = []
    path = out / f"part-{name}-0.jsonl.zst"
    with replacing(path) as draft, zstandard.open(draft, "wt", encoding="utf-8") as part:
        for file in find_files(downloads):
            for record in read_records(file, on_malformed=skipped.append):
                part.write(json.dumps(dict(record.fields), default=str) + "\n")
                count += 1
        if not count:
            raise InputError(f"{name}: no records in {downloads}. Delete that folder, and try again.")
    remove(downloads)

    say(f"{name}: {count:,} records in {path}")
    if skipped:
        say(f"{name}: skipped {len(skipped):,} unreadable records, first at {skipped[0]}")


def _download(chosen: HubSet, folder: Path) -> None:
    from huggingface_hub import HfApi, hf_hub_download

    # File by file, since `snapshot_download` takes half a folder for a whole one when the Hub is unreachable.
    where: dict[str, Any] = {"repo_type": "dataset", "revision": chosen.revision}
    try:
        names = HfApi().list_repo_files(chosen.repo, **where)
        for name in names:
            if any(fnmatch(name, pattern) for pattern in chosen.files):
                hf_hub_download(chosen.repo, name, local_dir=folder, **where)
    except Exception as error:  # the Hub and its HTTP client share no base class
        raise InputError(
            f"cannot download {chosen.repo} ({first_line(error)}). Try again later, or name the other sets."
        ) from None


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"of {', '.join(SETS)}; by default all")
    parser.add_argument("--out", type=Path, default="data/instruction_data", help="default: %(default)s")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.sets if name not in SETS]:
        parser.error(f"no set is called {unknown[0]}; the sets are {', '.join(SETS)}")

    quiet_libraries()
    try:
        require_writable(args.out, "--out")
        for name in args.sets or SETS:
            fetch(name, args.out)
    except InputError as error:
        say(f"error: {error}")
        return REFUSED
    return 0


if __name__ == "__main__":
    sys.exit(main())
