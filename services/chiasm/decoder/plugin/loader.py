"""Makes each of vLLM's loaders build its class with no tower, and check what it loads."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.tokenizers import cached_tokenizer_from_config

from chiasm.decoder.plugin import notes
from chiasm.decoder.plugin.notes import Notes
from chiasm.decoder.plugin.reports import with_progress
from chiasm.models import adapters
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.family import UNADAPTABLE
from chiasm.models.split.config import cause
from chiasm.models.split.weights import Layers, Weights, leave_out, load_checked
from chiasm.runtime.errors import StartupError

_create_whole = BaseModelLoader.create_model


def install() -> None:
    BaseModelLoader.create_model = create_model


def create_model(self: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
    """Drops the towers once the class is built, before any weight is read. vLLM's own way, a limit
    of no items, drops them sooner, and Qwen3-VL then turns its deepstack off."""
    ours = None if model_config.runner_type == "draft" else Notes.of(model_config)
    if ours is None:
        return _create_whole(self, vllm_config, model_config, prefix)

    with _telling_the_decoder(model_config.model):
        with _plain_experts(vllm_config.lora_config, ours):
            model = _create_whole(self, vllm_config, model_config, prefix)
        for name in getattr(model, "_tower_model_names", ()):
            leave_out(model, name)
        layers = Layers(model)
        _check_adapters(layers, ours)
        _check_score_head(model, model_config)
    if not ours.max_unit_rows:
        tensors = filter(layers.is_for_encoders, Checkpoint(model_config.model).shard_of)
        notes.leave(model_config.model, notes.TOWER_TENSORS, sorted(tensors))
    load = model.load_weights

    def load_weights(weights: Weights) -> set[str] | None:
        weights = with_progress(weights, ours.weight_bytes)
        if ours.converter:
            convert = import_module(ours.converter).convert
            weights = convert(weights, model_config.hf_text_config.to_dict())
        with _telling_the_decoder(model_config.model):
            return load_checked(model, load, weights, model_config)

    model.load_weights = load_weights
    return model


def _check_adapters(layers: Layers, ours: Notes) -> None:
    for adapter, names in ours.adapters.items():
        for name in names:
            tensor = f"{name}.weight"
            is_known = ".experts" in name or layers.layer_of(tensor) is not None
            if layers.is_for_encoders(tensor) or not is_known or name.endswith(UNADAPTABLE):
                raise adapters.refusal(adapter, name, in_tower=layers.is_for_encoders(tensor))


def _check_score_head(model: Any, model_config: Any) -> None:
    """vLLM makes a reranker's head from two rows of the language model's. If that keeps no head of
    its own, or lacks the tokens, vLLM takes other rows and says nothing."""
    if not (tokens := getattr(model_config.hf_config, "classifier_from_token", None)):
        return
    inner = model.get_language_model() if model_config.is_multimodal_model else model
    if not hasattr(inner, "compute_logits"):
        raise StartupError("vLLM cannot make a reranker of this architecture's head")
    if unknown := set(tokens) - cached_tokenizer_from_config(model_config).get_vocab().keys():
        raise StartupError(f"classifier_from_token: the vocabulary lacks {sorted(unknown)}")


@contextmanager
def _plain_experts(lora_config: Any, ours: Notes) -> Iterator[None]:
    """With any adapter, vLLM would build experts that can take one. Few of its kernels can, and
    none on a CPU. So unless an adapter changes them, they are built as if it targeted no layer."""
    layers = [name for names in ours.adapters.values() for name in names]
    if not layers or lora_config.target_modules or any(".experts" in name for name in layers):
        yield
        return
    lora_config.target_modules = ["no_layer"]
    try:
        yield
    finally:
        lora_config.target_modules = None


@contextmanager
def _telling_the_decoder(folder: str) -> Iterator[None]:
    """vLLM tells it only that a worker has failed."""
    try:
        yield
    except Exception as error:
        notes.leave(folder, notes.PROBLEM, cause(error))
        raise
