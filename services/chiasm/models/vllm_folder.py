"""The folder that vLLM opens: a checkpoint's small files, and its code only if that is trusted."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from chiasm.models.checkpoint.files import SMALL_FILES, Checkpoint
from chiasm.models.checkpoint.modules import module_files
from chiasm.models.checkpoint.quantization import MODELOPT_CONFIG
from chiasm.models.family import NativeFamily, published_tokenizer
from chiasm.models.registry import is_tuned, known_family
from chiasm.models.vocabulary import load_vocabulary
from chiasm.runtime.errors import StartupError
from chiasm.runtime.settings import DeviceSettings

COMMIT = re.compile("[0-9a-f]{40}")
# With these beside the usual files, vLLM and transformers would switch to Mistral's own formats.
MISTRAL_FILES = ("params.json", "tekken.json", "consolidated.safetensors.index.json")
# transformers reads these in place of what a plain tokenizer's settings omit, and fails on some.
LEGACY_TOKENIZER_FILES = ("special_tokens_map.json", "added_tokens.json")
NAMING_CODE = (
    "config.json",
    "tokenizer_config.json",
    "processor_config.json",
    "preprocessor_config.json",
)


def runs_own_code(checkpoint: Checkpoint, settings: DeviceSettings) -> bool:
    """Whether the checkpoint has code, and may run it. Code that could change later is refused."""
    if not settings.trust_remote_code or is_tuned(checkpoint, settings.encoder_impl):
        return False
    maps = [checkpoint.json(name, optional=True).get("auto_map") for name in NAMING_CODE]
    if not any(maps):
        return False
    if elsewhere := re.search(r"([\w.-]+/[\w.-]+)--", json.dumps(maps)):
        raise StartupError(
            f"{checkpoint.name} takes code from {elsewhere[1]}, which --revision does not pin; "
            "serve a folder that holds that code"
        )
    if checkpoint.commit and not COMMIT.fullmatch(checkpoint.revision or ""):
        raise StartupError(
            f"--trust-remote-code needs a commit, so that the code cannot change; read the code of "
            f"{checkpoint.name}, and add --revision {checkpoint.commit}"
        )
    return True


def write_vllm_folder(
    folder: Path, checkpoint: Checkpoint, settings: DeviceSettings, *, quantized: bool = True
) -> None:
    """Weights are left to the caller. An encoder's folder is not `quantized`, since its tower never
    is, and the language model's kernels may not exist on its device."""
    family, tuned = known_family(checkpoint), is_tuned(checkpoint, settings.encoder_impl)
    config, left_out = checkpoint.config, {*MISTRAL_FILES}
    written: dict[str, Any] = {}
    if runs_own_code(checkpoint, settings):
        for path in checkpoint.fetch_code():
            shutil.copy(path, folder)  # transformers looks for imports beside a link's target
    elif family:
        config = _without(config, "auto_map")
        if tuned or family.chat.tokenizer_json is not published_tokenizer:
            written = _plain_tokenizer(checkpoint, family)
            left_out.update(LEGACY_TOKENIZER_FILES)
    if family and (tuned or "text_config" in (family.language.engine_config or {})):
        config = _without(family.language.engine_config or config, "auto_map")
    if family and tuned and not is_classifier(checkpoint.config.get("architectures")):
        config["architectures"] = [family.language.architecture]
    if not quantized:
        config = _without(config, "quantization_config")
        left_out.add(MODELOPT_CONFIG)

    for name, content in (written | {"config.json": json.dumps(config)}).items():
        (folder / name).write_text(content, encoding="utf-8")
    for path in (path for pattern in SMALL_FILES for path in checkpoint.folder.glob(pattern)):
        if path.name not in left_out and not (folder / path.name).exists():
            (folder / path.name).symlink_to(path)
    for name in module_files(checkpoint):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(checkpoint.folder / name, folder / name)  # vLLM refuses a link here


def is_classifier(architectures: Any) -> bool:
    """Whether vLLM would give the model a head that scores, as a reranker has."""
    names = architectures if isinstance(architectures, list) else []
    return any(str(name).endswith("ForSequenceClassification") for name in names)


def _plain_tokenizer(checkpoint: Checkpoint, family: NativeFamily) -> dict[str, str]:
    """The family's tokenizer, in files that need no class of the checkpoint's."""
    vocabulary = load_vocabulary(checkpoint, family)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": vocabulary.grammar_end_token,
    }
    return {
        "tokenizer.json": vocabulary.tokenizer_json,
        "tokenizer_config.json": json.dumps(settings),
    }


def _without(config: Any, key: str) -> Any:
    if not isinstance(config, dict):
        return config
    return {name: _without(value, key) for name, value in config.items() if name != key}
