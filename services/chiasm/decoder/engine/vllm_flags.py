"""The flags of `vllm serve` that must not reach the engine. Nothing here imports vLLM."""

import functools
import json
import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

log = logging.getLogger(__name__)

REFUSED_STATUS = 3  # the exit status of parser.py when it refuses the arguments
SEVERAL = -1  # in place of a flag's number of values: one or more
SYNONYMS = {
    "-tp": "tensor-parallel-size",
    "--tensor-parallel": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "--pipeline-parallel": "pipeline-parallel-size",
    "-dp": "data-parallel-size",
    "-ep": "enable-expert-parallel",
    "-asc": "api-server-count",
}
FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(?:\.([\w.+-]+))?(?:=(.*))?", re.DOTALL)


def _table(reasons: dict[str, str]) -> dict[str, str]:
    return {name: reason for names, reason in reasons.items() for name in names.split()}


_OWN_ENCODERS = "images are encoded outside the engine"
_OUTSIDE = "the tuned families need none, and other models take it outside --engine-args"
UNNEEDED_SWITCHES = _table(
    {
        "trust-remote-code": _OUTSIDE,
        "enable-auto-tool-choice": "tool calls are always read",
        "skip-mm-profiling mm-device-do-normalize": _OWN_ENCODERS,
        "enable-prompt-tokens-details enable-request-id-headers interleave-mm-strings "
        "trust-request-mm-kwargs enable-ssl-refresh": "it is always so",
        "disable-log-requests disable-uvicorn-access-log disable-fastapi-docs "
        "use-tqdm-on-load": "there is no such output",
    }
)
UNNEEDED_OPTIONS = _table(
    {
        "tool-call-parser": _OUTSIDE,
        "mm-encoder-tp-mode mm-encoder-attn-backend mm-tensor-ipc mm-processor-device "
        "mm-ipc-gpu-memory-gb renderer-num-workers": _OWN_ENCODERS,
        "mm-processor-cache-gb mm-processor-cache-type mm-shm-cache-max-object-size-mb "
        "mm-hasher-algorithm mm-shm-cache-buffer-name": "embeddings are cached in Redis",
        "api-server-count": "gateways are scaled on their own",
        "uvicorn-log-level max-log-len disable-access-log-for-endpoints": "a request logs a line",
        "code-revision": "a checkpoint's code is that of its --revision",
    }
)
# Values that match what Chiasm does anyway, so that a flag with one is dropped, not refused.
USUAL_VALUES: dict[str, Sequence[Any]] = {
    "tokenizer-mode": ["auto", "hf"],
    "config-format": ["auto", "hf"],
    "model-impl": ["auto", "vllm"],
    "chat-template-content-format": ["auto", "openai"],
    "media-io-kwargs": [{"video": {"num_frames": -1}}],
}
REFUSED = _table(
    {
        "model revision dtype served-model-name lora-modules reasoning-parser chat-template "
        "mm-processor-kwargs generation-config override-generation-config language-model-only "
        "default-chat-template-kwargs allowed-media-domains": "Chiasm has this flag itself; give "
        "it to `chiasm serve` or to the service that takes it, and not in --engine-args",
        "limit-mm-per-prompt": "`chiasm serve` takes it with counts for image, video and audio, "
        "outside --engine-args; a gateway takes --max-images, --max-videos and --max-audios",
        "tokenizer tokenizer-revision tokenizer-mode skip-tokenizer-init hf-config-path "
        "config-format": "the checkpoint's own files are used; serve a folder that has yours",
        "io-processor-plugin": "the gateway reads the requests",
        "model-impl model-class-overrides enable-mm-embeds ec-transfer-config ec-manager-config "
        "ec-events-config mm-encoder-only": "loading embeddings from the encoders depends on it",
        "enable-prompt-embeds": "requests cannot carry embeddings",
        "media-io-kwargs": "set fps and max_frames in --mm-processor-kwargs",
        "video-pruning-rate video-pruning-method mm-encoder-attn-dtype mm-encoder-fp8-scale-path "
        "mm-encoder-fp8-scale-save-path mm-encoder-fp8-scale-save-margin "
        "mm-encoder-fp8-scale-save-every-wrap": "the encoders lack it",
        "enable-tower-connector-lora default-mm-loras": "merge such an adapter into the model",
        "allowed-local-media-path": "send files as data URLs",
        "download-dir": "set HF_HUB_CACHE",
        "hf-token": "set HF_TOKEN",
        "ssl-keyfile ssl-certfile ssl-ca-certs ssl-cert-reqs ssl-ciphers": "the gateway takes it",
        "uds root-path middleware": "put a proxy in front of the gateway for that",
        "headless": "run `chiasm decoder` with --node-rank on the other nodes",
        "chat-template-content-format": "templates are always given lists of parts",
        "reasoning-parser-plugin tool-parser-plugin reasoning-config": "only vLLM's own parsers "
        "are used",
        "enable-sleep-mode enable-return-routed-experts return-sampling-mask": "no route has it",
    }
)


@dataclass(frozen=True)
class Flag:
    name: str  # without its dashes
    key: str  # what follows a dot: "video" in --limit-mm-per-prompt.video
    values: tuple[str, ...]
    words: tuple[str, ...]  # as typed

    @property
    def value(self) -> Any:
        """The flag's value, parsed if it is JSON, and nested under any dotted keys."""
        value: Any = " ".join(self.values)
        with suppress(ValueError):
            value = json.loads(value)
        for key in reversed(self.key.split(".") if self.key else []):
            value = {key: value}
        return value


def read_flags(words: Sequence[str], num_values: dict[str, int]) -> tuple[list[Flag], list[str]]:
    """The flags, and the words that belong to none. A flag that `num_values` does not name takes
    every word up to the next flag. One with SEVERAL takes its first whatever it looks like."""
    counts = dict.fromkeys(UNNEEDED_SWITCHES, 0) | dict.fromkeys(UNNEEDED_OPTIONS, 1) | num_values
    flags, others, waiting = [], [], list(words)
    while waiting:
        word = waiting.pop(0)
        if not (found := FLAG.fullmatch(word)):
            others.append(word)
            continue
        spelling, key, attached = found.groups()
        spelling = spelling.replace("_", "-")
        name = SYNONYMS.get(spelling, spelling.removeprefix("--"))
        count = 0 if attached is not None else counts.get(name.removeprefix("no-"))
        if count is None or count == SEVERAL:
            least = 1 if count == SEVERAL else 0
            later_flags = (i for i, w in enumerate(waiting) if i >= least and FLAG.fullmatch(w))
            count = next(later_flags, len(waiting))
        taken, waiting = waiting[:count], waiting[count:]
        values = taken if attached is None else [attached]
        flags.append(Flag(name, key or "", tuple(values), (word, *taken)))
    return flags, others


def without_unneeded(flags: Iterable[Flag]) -> list[Flag]:
    """Drops the flags that have no effect in Chiasm, and logs a warning for each."""
    needed = []
    for flag in flags:
        positive = flag.name.removeprefix("no-")
        reason = UNNEEDED_SWITCHES.get(positive) or UNNEEDED_OPTIONS.get(flag.name)
        usual = flag.value in USUAL_VALUES.get(flag.name, ())
        if usual or (flag.name.startswith("no-") and positive in REFUSED):
            reason = "it is always so"
        if reason:
            note_unneeded(flag.name, reason)
        else:
            needed.append(flag)
    return needed


@functools.lru_cache(maxsize=256)  # warn once, though the arguments are parsed several times
def note_unneeded(name: str, reason: str) -> None:
    log.warning("--%s is not needed: %s", name, reason)
