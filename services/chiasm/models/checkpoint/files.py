"""A model's files, in a folder or on the hub. Weights are fetched only when asked for."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import disable_progress_bars

from chiasm.runtime.errors import StartupError

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
PROFILE = "chiasm_profile.json"  # no checkpoint has it; see generic/profile.py
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
# Those of them that gateways and preprocessors read. A user's folder may hold private ones too.
SHARED_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",
    *PROCESSOR_FILES,
    PROFILE,
)
INDEX = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
FLOAT_DTYPES = ("BF16", "F16", "F32")
# Matches the configuration keys whose values are integers, which some tools save as 20.0.
COUNTS = re.compile(
    r"(size|head_dim|layers|heads|experts|_tok|_ids?|_index|indexes|embeddings|_rank|_edge|_limit"
    r"|_frame|_side|pixels|frames|depth|_height|_width|section|resample|^scale_factor|^top_k|^r"
    r"|resolutions|^\d+)$"
)
MEDIA_SETTINGS = re.compile("vision|visual|image|audio|speech|thinker")  # among config.json's keys
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class TensorHeader:
    shard: str
    dtype: str  # as safetensors spells it: "BF16"
    shape: tuple[int, ...]
    offsets: tuple[int, int]  # from the end of the shard's header


class ModelFiles:
    """The files of a model or of an adapter."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.name, self.revision = model, revision
        self.commit: str | None = None
        self.peers_commit = ""  # the commit of the peer that has sent these files, if one has
        if Path(model).expanduser().is_dir():
            self.folder = Path(model).expanduser().absolute()
        elif HUB_ID.fullmatch(model):
            with disable_progress_bars():
                self.folder = self._download(SMALL_FILES, revision)
            # Later downloads name the commit, so a branch that moves cannot mix two versions.
            self.commit = self.folder.name
        else:
            raise StartupError(f"{model} is neither a folder nor a Hugging Face model id")

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def read(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except OSError as error:
            raise StartupError(f"cannot read {name} of {self.name}: {error.strerror}") from None

    def json(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        if optional and not self.has(name):
            return {}
        try:
            content = json.loads(self.read(name), object_hook=_with_integer_counts)
        except ValueError as error:
            raise StartupError(f"{name} of {self.name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise StartupError(f"{name} of {self.name} is not a JSON object")
        return content

    def fetch(self, shards: Iterable[str]) -> None:
        """Makes sure that these weight files are in `folder`."""
        missing = sorted(shard for shard in set(shards) if not self.has(shard))
        if missing and self.commit:
            self._download(missing, self.commit)
        for shard in missing:
            if not self.has(shard):
                raise StartupError(f"{self.name} has no {shard}")

    def headers(self, shards: Iterable[str], *, fetch: bool = False) -> dict[str, TensorHeader]:
        """The shards' tensor headers. Without `fetch`, a shard that is still on the hub is not
        downloaded: only its header is read."""
        shards = sorted(set(shards))
        if fetch or not self.commit:
            self.fetch(shards)
        headers = {}
        for shard in shards:
            try:
                if self.has(shard):
                    file = hub.parse_local_safetensors_file_metadata(self.folder / shard)
                    self._check_length(shard, [t.data_offsets[1] for t in file.tensors.values()])
                else:
                    file = hub.parse_safetensors_file_metadata(
                        self.name, shard, revision=self.commit
                    )
            except (hub_errors.SafetensorsParsingError, OSError) as error:
                raise StartupError(f"cannot read {shard}: {_first_line(error)}") from None
            for name, tensor in file.tensors.items():
                headers[name] = TensorHeader(
                    shard, tensor.dtype, tuple(tensor.shape), tensor.data_offsets
                )
        return headers

    def tensor_bytes(self, header: TensorHeader, limit: int | None = None) -> bytes:
        """A tensor's raw bytes, without safetensors or torch, which the small image lacks. A shard
        begins with its header's length in 8 bytes, and then the header."""
        start, end = header.offsets
        size = end - start if limit is None else min(limit, end - start)
        with (self.folder / header.shard).open("rb") as file:
            file.seek(int.from_bytes(file.read(8), "little") + start, os.SEEK_CUR)
            return file.read(size)

    def _check_length(self, shard: str, tensor_ends: list[int]) -> None:
        with (self.folder / shard).open("rb") as file:
            needed = 8 + int.from_bytes(file.read(8), "little") + max(tensor_ends, default=0)
            if file.seek(0, os.SEEK_END) < needed:
                raise StartupError(f"{shard} of {self.name} is cut short; download it again")

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        try:
            return Path(
                hub.snapshot_download(self.name, revision=revision, allow_patterns=patterns)
            )
        except (OSError, hub_errors.HfHubHTTPError, hub_errors.HFValidationError) as error:
            if hub.constants.HF_HUB_OFFLINE:
                raise StartupError(
                    f"{self.name} is not a folder, HF_HUB_OFFLINE is set, and the Hugging Face "
                    f"cache lacks its files; fill it with `hf download {self.name}`"
                ) from None
            raise StartupError(
                f"{self.name} is not a folder, and the Hugging Face hub did not supply it; check "
                f"the name, and set HF_TOKEN if it is private ({_first_line(error)})"
            ) from None


class Checkpoint(ModelFiles):
    def __init__(self, model: str, revision: str | None = None) -> None:
        super().__init__(model, revision)
        if self.has(ADAPTER_CONFIG) and not self.has("config.json"):
            base = self.json(ADAPTER_CONFIG).get("base_model_name_or_path") or "its base model"
            raise StartupError(
                f"{model} is an adapter, not a model; serve {base} with "
                f"--lora-modules NAME={model}, or merge the two"
            )
        self.config = self.json("config.json")

    @cached_property
    def shard_of(self) -> dict[str, str]:
        """Each tensor's file."""
        if self.has(INDEX):
            shard_of = dict(self.json(INDEX)["weight_map"])
            for shard in set(shard_of.values()):
                if Path(shard).is_absolute() or ".." in Path(shard).parts:
                    raise StartupError(f"{INDEX} of {self.name} names {shard}, outside its folder")
            return shard_of
        return dict.fromkeys(self.headers([SINGLE_SHARD]), SINGLE_SHARD)

    @property
    def shards(self) -> set[str]:
        return set(self.shard_of.values()) if self.has(INDEX) else {SINGLE_SHARD}

    @property
    def weight_bytes(self) -> int:
        """The size of all weights, which need not have been fetched."""
        stated = self.json(INDEX, optional=True).get("metadata", {}).get("total_size")
        return int(
            stated or sum(h.offsets[1] - h.offsets[0] for h in self.headers(self.shards).values())
        )

    @property
    def has_media_settings(self) -> bool:
        """Whether it may take more than text. This needs no vLLM, so the launcher can ask too."""
        return any(map(self.has, PROCESSOR_FILES)) or any(map(MEDIA_SETTINGS.search, self.config))

    def fetch_code(self) -> list[Path]:
        """Its Python files, for --trust-remote-code."""
        if self.commit:
            self._download(["*.py"], self.commit)
        return sorted(self.folder.glob("*.py"))

    def shared_files(self) -> list[Path]:
        return [self.folder / name for name in SHARED_FILES if self.has(name)]

    def image_settings(self) -> dict[str, Any]:
        """The image processor's settings, from transformers' current file or its older one."""
        return self._processor_part("image_processor") or self.json("preprocessor_config.json")

    def video_settings(self) -> dict[str, Any]:
        saved = self._processor_part("video_processor")
        return saved or self.json("video_preprocessor_config.json", optional=True)

    def chat_template(self) -> str | None:
        """The chat template, from the files that transformers' processors try, in their order."""
        if self.has("chat_template.jinja"):
            return self.read("chat_template.jinja").decode("utf-8-sig")
        for name in ("chat_template.json", "tokenizer_config.json"):
            source = self.json(name, optional=True).get("chat_template")
            if isinstance(source, list):  # several, by name
                source = {entry["name"]: entry["template"] for entry in source}.get("default")
            if isinstance(source, str):
                return source
        return None

    def _processor_part(self, name: str) -> dict[str, Any]:
        return self.json("processor_config.json", optional=True).get(name) or {}


def _with_integer_counts(settings: dict[str, Any]) -> dict[str, Any]:
    def whole(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(whole, value))
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return {key: whole(value) if COUNTS.search(key) else value for key, value in settings.items()}


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
