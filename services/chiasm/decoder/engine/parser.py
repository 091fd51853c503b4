"""Reads engine arguments with vLLM's own parser. Run as a program, it only checks them."""

import difflib
import logging
import shlex
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any, NoReturn

from vllm import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from chiasm.decoder.engine.vllm_flags import (
    REFUSED,
    REFUSED_STATUS,
    note_unneeded,
    read_flags,
    without_unneeded,
)
from chiasm.models.vllm_folder import is_classifier
from chiasm.runtime.errors import StartupError

UNKNOWN = "neither Chiasm nor vLLM's engine has this flag"
GRAMMAR_BACKENDS = ("auto", "guidance", "xgrammar")


class _Parser(FlexibleArgumentParser):
    unknown: list[str]

    def parse_known_args(self, *args: Any, **kwargs: Any) -> tuple[Namespace, list[str]]:
        """Keeps unknown words instead of failing, so that all problems are reported at once."""
        parsed, self.unknown = super().parse_known_args(*args, **kwargs)
        return parsed, []

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def parse_engine_args(text: str, own_flags: tuple[str, ...] = ()) -> AsyncEngineArgs:
    """Parses --engine-args. `own_flags` are Chiasm's, to suggest for a misspelt flag."""
    parser = AsyncEngineArgs.add_cli_args(_Parser(add_help=False))
    untouched = parser.parse_args([])
    try:
        flags, strays = read_flags(shlex.split(text), {})
    except ValueError as error:
        raise StartupError(f"--engine-args: {error}") from None
    flags = without_unneeded(flags)
    problems = [f"--{flag.name}: {REFUSED[flag.name]}" for flag in flags if flag.name in REFUSED]
    words = [word for flag in flags if flag.name not in REFUSED for word in flag.words]
    try:
        given = parser.parse_args(words)
    except (ValueError, IndexError) as error:  # IndexError: a dotted flag without a value
        problems.append(str(error))
    else:
        known = [*own_flags, *(f"--{name.replace('_', '-')}" for name in vars(untouched))]
        problems += _unknown([*strays, *parser.unknown], known)
        problems += _refused_values(given, untouched)
    if problems:
        raise StartupError("cannot honour " + "; ".join(dict.fromkeys(problems)))
    # Any local folder, so that vLLM does not look up its default model.
    given.model = str(Path(__file__).parent)
    return AsyncEngineArgs.from_cli_args(given)


def _unknown(words: list[str], known: list[str]) -> list[str]:
    flags, strays = read_flags(words, {})
    problems = [f"{word}: it belongs to no flag, and MODEL must come first" for word in strays]
    for flag in flags:
        typed = flag.words[0].partition("=")[0]
        near = difflib.get_close_matches(typed, known, n=1, cutoff=0.85)
        problems.append(f"{typed}: {UNKNOWN}" + "".join(f" (is it {name}?)" for name in near))
    return problems


def _refused_values(given: Namespace, untouched: Namespace) -> list[str]:
    """Finds refused settings by their parsed values, since vLLM also accepts abbreviated flags."""
    problems = [
        f"--{name}: {reason}"
        for name, reason in REFUSED.items()
        if vars(given).get(key := name.replace("-", "_")) != vars(untouched).get(key)
    ]
    outputs = given.structured_outputs_config
    if outputs.backend not in GRAMMAR_BACKENDS or outputs != type(outputs)(outputs.backend):
        problems.append("--structured-outputs-config: Chiasm writes and enforces its own grammars")
    elif outputs.backend != "auto":
        note_unneeded("structured-outputs-config", "llguidance enforces Chiasm's grammars")
    if isinstance(given.hf_overrides, dict):
        fixed = given.hf_overrides.keys() & {"vision_config", "architectures", "model_type"}
        if is_classifier(given.hf_overrides.get("architectures")):  # it only adds a head
            fixed.remove("architectures")
        problems += [f"--hf-overrides: it reaches only the language model, not {k}" for k in fixed]
    return problems


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # the decoder itself warns of unneeded flags
    try:
        parse_engine_args(sys.stdin.read(), tuple(sys.argv[1:]))
    except StartupError as refusal:
        print(refusal)
        sys.exit(REFUSED_STATUS)
