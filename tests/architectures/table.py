"""The table of verdicts, which is the end of docs/models.md."""

import re
from collections import Counter, defaultdict
from importlib.metadata import version
from pathlib import Path

from tests.architectures.judge import ABSENT, MATCHED, NOT_TRIED, ONLY_VLLM, REFUSED

PAGE = Path(__file__).parents[2] / "docs/models.md"
START = "<!-- `make test-architectures` writes the rest of this page. -->\n"
RESULTS = (MATCHED, ONLY_VLLM, REFUSED, NOT_TRIED)
MAX_NOTE = 160


def is_worse(name, verdict):
    rows = re.findall(rf"^\| (.+?) \| {MATCHED} \|", PAGE.read_text(), re.MULTILINE)
    return verdict.result != MATCHED and _short(name) in "; ".join(rows).split("; ")


def write(verdicts):
    counts = Counter(verdict.result for name, verdict in verdicts.items() if ", as " not in name)
    absent = [_short(name) for name, verdict in verdicts.items() if verdict.note == ABSENT]
    unbuilt = [
        _short(name)
        for name, verdict in verdicts.items()
        if verdict.result == NOT_TRIED and verdict.note != ABSENT
    ]
    alike = defaultdict(list)
    for result in (MATCHED, ONLY_VLLM, REFUSED):
        for name, verdict in verdicts.items():
            if verdict.result == result:
                alike[result, ", ".join(verdict.kinds), _cell(verdict.note)].append(_short(name))
    rows = [f"| {' | '.join(['; '.join(names), *cells])} |" for cells, names in alike.items()]
    lines = [
        "",
        f"With vLLM {version('vllm')} and transformers {version('transformers')}: "
        + ", ".join(f"{counts[result]} {result}" for result in RESULTS)
        + '. Names are given without "ForConditionalGeneration".',
        "",
        "| Architecture | Verdict | Media | Note |",
        "|---|---|---|---|",
        *rows,
        "",
        f"These {len(unbuilt)} were not tried, as no tiny model could be built that unsplit vLLM "
        f"runs; the sweep prints each error: {', '.join(unbuilt)}.",
        "",
        f"These {len(absent)} were not tried, as transformers has no class of the name from which "
        f"to build a tiny model: {', '.join(absent)}.",
    ]
    PAGE.write_text(PAGE.read_text().partition(START)[0] + START + "\n".join(lines) + "\n")


def _short(name):
    return name.replace("ForConditionalGeneration", "")


def _cell(note):
    """One line, without the scratch folder's name, and with no mark-up."""
    text = re.sub(r"cannot serve \S+: |vLLM did not start: |\w+Error: ", "", " ".join(note.split()))
    text = re.sub(r"(?<![\w<])/\w\S+/\S+", "its folder", text)
    if len(text) > MAX_NOTE:
        text = text[:MAX_NOTE].rpartition(" ")[0] + " ..."
    return re.sub(r"([|<*`\[])", r"\\\1", text)
