"""vLLM's class for a model, built with no engine and no language model."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.multimodal.utils import group_and_batch_mm_kwargs

from chiasm.models.checkpoint.files import FLOAT_DTYPES, Checkpoint
from chiasm.models.generic.media import kind_of
from chiasm.models.identity import quantized_tower
from chiasm.models.native.layers.copies import Copier, CudaCopier
from chiasm.models.split.describe import Described
from chiasm.models.split.processor import Item
from chiasm.models.split.proof import NotProved, trial_shapes
from chiasm.models.split.weights import Layers, leave_out, load_checked
from chiasm.models.tensor_check import PACKED_WEIGHTS
from chiasm.wire.types import Layout, UnitShape


class _TowerLoader(DefaultModelLoader):
    """Fetches and reads only the tower's tensors. Without `real` weights, it reads their headers
    and makes up their values."""

    def __init__(self, config: Any, checkpoint: Checkpoint, *, real: bool) -> None:
        super().__init__(config.load_config)
        self._checkpoint, self._real = checkpoint, real
        self.tensors: list[str] = []

    def create_model(self, *args: Any, **kwargs: Any) -> Any:
        model = super().create_model(*args, **kwargs)
        if not Layers(model).language:
            raise NotProved("vLLM does not mark its language model, so every encoder would load it")
        for name in [name for name, _ in model.named_modules() if name.endswith("lm_head")]:
            leave_out(model, name)
        return model

    def load_weights(self, model: Any, model_config: Any) -> None:
        loaded = load_checked(model, model.load_weights, self._read(model), model_config)
        self.track_weights_loading(model, loaded)

    def _read(self, model: Any) -> Iterator[tuple[str, Tensor]]:
        checkpoint = self._checkpoint
        shard_of = checkpoint.shard_of
        self.tensors = sorted(filter(Layers(model).is_for_encoders, shard_of))
        headers = checkpoint.headers({shard_of[name] for name in self.tensors}, fetch=self._real)
        for name in self.tensors:
            header = headers[name]
            is_float = header.dtype in FLOAT_DTYPES
            if name.endswith(PACKED_WEIGHTS) or (name.endswith(".weight") and not is_float):
                raise quantized_tower(checkpoint, name)
            if not self._real:
                yield name, torch.full(header.shape, 1e-3 if is_float else 0)
                continue
            with safe_open(checkpoint.folder / header.shard, "pt") as file:
                yield name, file.get_tensor(name)


class VllmTower:
    """Has a TowerRunner's interface. Its units are whole items, as vLLM's processor takes them."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Any,  # a VllmConfig
        described: Described,
        device: torch.device,
        *,
        real: bool = True,
    ) -> None:
        assert described.processor
        self.device, self.dtype = device, config.model_config.dtype
        self.copier = (CudaCopier if device.type == "cuda" else Copier)(device)
        self._config, self._processor = config, described.processor
        self._profile = described.family.profile
        # Set only now, since a CPU's configuration refuses it for a model runner that we lack.
        config.model_config.multimodal_config.mm_encoder_only = True
        loader = _TowerLoader(config, checkpoint, real=real)
        with set_current_vllm_config(config):
            _join_group_of_one(Path(config.model_config.model), device)
            with _without_attention():
                self._model = loader.load_model(config, config.model_config)
        self.tensors = loader.tensors  # their names in the checkpoint
        self.widths = {kind: self._prove(kind) for kind in self._profile.media}

    def layout(self, shape: UnitShape) -> Layout:
        """Any thread may call this. Raises InvalidRequest."""
        kind = kind_of(shape)
        layout = self._processor.layout(shape, self._profile.media[kind])
        (unit,) = layout.units
        assert unit.splice
        unit = replace(unit, splice=unit.splice._replace(width=self.widths[kind]))
        return replace(layout, units=(unit,))

    @torch.inference_mode()
    def __call__(self, units: Sequence[UnitShape], pixels: Sequence[Tensor]) -> list[Tensor]:
        inputs = []
        for unit, data in zip(units, pixels, strict=True):
            modality = self._profile.media[kind_of(unit)]
            layout, tensors = self._processor.process(Item(unit, data.numpy()), modality)
            assert unit.splice
            if layout.units[0].splice != unit.splice._replace(width=0):
                raise ValueError("the item's tokens are not those of a blank one of its size")
            inputs.append((unit.splice.modality, tensors))
        embeddings = self._embed(inputs)
        for unit, embedding in zip(units, embeddings, strict=True):
            if embedding.shape != (unit.num_rows, self.widths[kind_of(unit)]):
                raise ValueError(f"an item of {unit.num_rows} rows gave {list(embedding.shape)}")
        return embeddings

    def _embed(self, inputs: Sequence[tuple[str, Any]]) -> list[Tensor]:
        embeddings: list[Tensor] = []
        with set_current_vllm_config(self._config), set_forward_context(None, self._config):
            for _, _, arguments in group_and_batch_mm_kwargs(inputs, device=self.device):
                embeddings.extend(self._model.embed_multimodal(**arguments))
        return [embedding.to(self.dtype).contiguous() for embedding in embeddings]

    @torch.inference_mode()
    def _prove(self, kind: str) -> int:
        """Encodes a test item, and returns the width of its rows."""
        shape = trial_shapes(kind, self._profile.sample_rate)[0]
        layout, tensors = self._processor.process(Item.noise(shape), self._profile.media[kind])
        assert layout.units[0].splice
        try:
            (embedding,) = self._embed([(layout.units[0].splice.modality, tensors)])
        except RuntimeError as error:
            if "should not be called" in str(error) or "meta" in str(error):
                raise NotProved(f"its {kind} tower uses weights of the language model") from error
            raise
        model_width = self._config.model_config.get_inputs_embeds_size()
        if (
            embedding.ndim != 2
            or len(embedding) != layout.num_rows
            or embedding.shape[1] % model_width
        ):
            raise NotProved(
                f"a test {kind} has {layout.num_rows} places in a prompt of width {model_width}, "
                f"but its embedding is {list(embedding.shape)}"
            )
        return int(embedding.shape[1])


def _join_group_of_one(folder: Path, device: torch.device) -> None:
    """vLLM's layers ask for their process groups even when there is no other process."""
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        init_distributed_environment(1, 0, f"file://{folder}/group", device.index or 0, "gloo")
        ensure_model_parallel_initialized(1, 1)


def _without_attention() -> Any:
    """vLLM's Transformers backend would look for it in the language model that it has left out."""
    method = "vllm.model_executor.models.transformers.base.Base._create_attention_instances"
    return patch(method, lambda *_: None)
