"""Questions and answers made from the standard library's docstrings: instruction data with no download."""

import hashlib
import inspect
import json
import re
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from samestep.files import replacing

# Importing any of these has no side effect.
_MODULES = """
    argparse array ast base64 binascii bisect builtins calendar cmath codecs collections configparser
    contextlib copy csv dataclasses datetime decimal difflib fnmatch fractions functools gc glob gzip heapq
    html inspect io ipaddress itertools json locale logging math operator os pathlib pickle platform pprint
    queue random re secrets shlex shutil socket statistics string struct subprocess sys tarfile tempfile
    textwrap threading time tokenize traceback unicodedata urllib.parse uuid warnings weakref zipfile zlib
"""
_QUESTIONS = ("What does {} do?", "What is {} for?", "Describe {}.")
_SENTENCE = re.compile(r"[A-Z][a-z]* [^=>]{10,120}?[a-z)]\.(?<!e\.g\.)(?<!i\.e\.)(?= [A-Z]|$)")


def write(path: str | Path) -> None:
    """Write a JSONL file of conversations. Its content follows the Python version and the platform."""
    _write(path, ({"messages": [question, answer]} for question, answer in _exchanges()))


def write_pairs(path: str | Path) -> None:
    """The same as preference pairs. The rejected reply is the answer to another question."""
    exchanges = list(_exchanges())
    others = [answer for _, answer in exchanges[1:] + exchanges[:1]]
    pairs = zip(exchanges, others, strict=True)
    _write(
        path, ({"prompt": [asked], "chosen": [right], "rejected": [wrong]} for (asked, right), wrong in pairs)
    )


def _write(path: str | Path, records: Iterable[dict[str, Any]]) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with replacing(Path(path)) as draft:
        draft.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")


def _exchanges() -> Iterator[tuple[dict[str, str], dict[str, str]]]:
    # Mixed, so that the tail, which is held out, is not all of one module.
    answers = sorted(dict(_answers()).items(), key=lambda pair: hashlib.sha256(pair[0].encode()).digest())
    for number, (name, answer) in enumerate(answers):
        question = _QUESTIONS[number % len(_QUESTIONS)].format(name)
        yield {"role": "user", "content": question}, {"role": "assistant", "content": answer}


def _answers() -> Iterator[tuple[str, str]]:
    """Each documented name, with its docstring's first sentence."""
    for module in _MODULES.split():
        for name, member in _members(import_module(module), module):
            docstring = member.__doc__ if isinstance(member.__doc__, str) else ""
            for paragraph in re.split(r"\n\s*\n", docstring)[:2]:  # the first may be a signature
                if sentence := _SENTENCE.match(" ".join(paragraph.split())):
                    yield name.removeprefix("builtins."), sentence[0]
                    break


def _members(owner: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    listed = vars(owner).get("__all__") if inspect.ismodule(owner) else None
    for name, member in sorted(vars(owner).items()):
        if name.startswith("_") or (listed is not None and name not in listed):
            continue
        if inspect.isroutine(member) or inspect.isclass(member):
            yield f"{prefix}.{name}", member
        if inspect.isclass(member) and inspect.ismodule(owner):
            yield from _members(member, f"{prefix}.{name}")
