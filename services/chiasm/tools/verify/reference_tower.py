"""transformers' tower and projector, with no language model. Needs only torch and transformers."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from chiasm.wire.types import UnitShape

# transformers builds a language model too, which is never run here.
NO_LANGUAGE = {"num_hidden_layers": 0, "vocab_size": 8, "pad_token_id": 0}
NO_LANGUAGE |= {"bos_token_id": 0, "eos_token_id": 0}
KIMI_VL_NAMES = {
    "multi_modal_projector": "mm_projector",
    "linear_1": "proj.0",
    "linear_2": "proj.2",
}
ARIA_SIDES = {128: 490, 256: 980}  # by an embedding's rows
# In half precision these give some patches their neighbours' positions, which is not rounding.
STRETCHING_LAYERS = ("Idefics3VisionEmbeddings", "SmolVLMVisionEmbeddings")
# Ours may be this many times as far from the exact result as transformers is in the same dtype.
# Two correct programs round in other places, and one's error can be a few times the other's.
ROUNDING_FACTOR = 4
# Even in float64 transformers works positions out in float32, which hides that part of its error.
# At the other end, a fault must show however much the reference itself rounds.
LEAST_LIMIT, GREATEST_LIMIT = 1e-4, 0.3


class ReferenceTower:
    def __init__(
        self,
        config: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """Takes a config.json, and the tower's and projector's tensors by their published names."""
        config, tensors = _without_language(config), dict(tensors)
        if config["model_type"] == "kimi_vl":
            _as_kimi_k25(config, tensors)
        settings = transformers.AutoConfig.for_model(**config)
        kind = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(settings)]
        model, loading = kind.from_pretrained(
            None, config=settings, state_dict=tensors, dtype=dtype, output_loading_info=True
        )
        if unknown := sorted(loading["unexpected_keys"]):
            raise ValueError(f"transformers does not know the tensor {unknown[0]}")
        self._model, self._dtype, self._device = model.model.to(device), dtype, device
        self._kind, self._vision = settings.model_type, settings.vision_config
        for module in self._model.modules():
            if type(module).__name__ in STRETCHING_LAYERS and dtype.itemsize < 4:
                _keep_in_float32(module, dtype)

    @torch.inference_mode()
    def __call__(self, picture: Tensor, num_rows: int) -> Tensor:
        """From one still unit, normalised, as [3, height, width], to its embedding."""
        picture = picture.to(self._device, self._dtype)
        if self._kind == "kimi_k25":
            return self._kimi(picture)
        if self._kind == "aria":
            return self._aria(picture, ARIA_SIDES[num_rows])
        if self._kind.startswith("qwen"):
            return self._qwen(picture)
        rows: Tensor = self._model.get_image_features(picture[None, None]).pooler_output[0]
        return rows

    def _kimi(self, picture: Tensor) -> Tensor:
        patches, grid = self._patches(picture)
        pooled = self._model.vision_tower(patches.flatten(0, 1), grid).pooler_output
        rows: Tensor = self._model.mm_projector(pooled)[:, 0]
        return rows

    def _aria(self, picture: Tensor, side: int) -> Tensor:
        padding = (0, side - picture.shape[2], 0, side - picture.shape[1])
        real = functional.pad(torch.ones_like(picture[:1]), padding).bool()
        output = self._model.get_image_features(functional.pad(picture, padding)[None], real)
        rows: Tensor = output.pooler_output[0]
        return rows

    def _qwen(self, picture: Tensor) -> Tensor:
        """Qwen's patches go square by square, and each twice, as the frames of a pair."""
        (patches, grid), side = self._patches(picture), self._vision.spatial_merge_size
        squares = patches.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2)
        pairs = torch.stack([squares.flatten(0, 3)] * self._vision.temporal_patch_size, 2)
        output = self._model.visual(pairs.flatten(1), grid)
        return torch.cat([output.pooler_output, *getattr(output, "deepstack_features", [])], 1)

    def _patches(self, picture: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, columns, 3, patch, patch], and their grid."""
        size = self._vision.patch_size
        patches = picture.unfold(1, size, size).unfold(2, size, size).movedim(0, 2)
        return patches, torch.tensor([[1, *patches.shape[:2]]], device=self._device)


def reference_embeddings(
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    units: Sequence[tuple[UnitShape, Tensor]],
    normalisation: tuple[Sequence[float], Sequence[float]],
    device: torch.device,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Encodes each unit's uint8 pixels alone. `normalisation` is a mean and a std."""
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in normalisation)
    tower, embeddings = ReferenceTower(config, tensors, device, dtype), []
    # cuDNN would round a float32 convolution's inputs to ten bits.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for shape, pixels in units:
            picture = pixels.view(shape.height, shape.width, 3).movedim(2, 0) / 255
            embeddings.append(tower((picture - mean) / std, shape.num_rows).cpu())
    return embeddings


def exact_dtype(dtype: torch.dtype) -> torch.dtype:
    """A dtype whose rounding is negligible beside that of the given one."""
    return torch.float64 if dtype == torch.float32 else torch.float32


def error_limit(rounding: float) -> float:
    """The error that our tower may have, given the reference's own in the same dtype. If the
    reference overflows there, nothing is known of its rounding."""
    if not math.isfinite(rounding):
        return math.nan
    return min(max(ROUNDING_FACTOR * rounding, LEAST_LIMIT), GREATEST_LIMIT)


def relative_error(actual: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The relative error of the unit that is furthest from its reference."""
    if [x.shape for x in actual] != [x.shape for x in exact]:
        return math.inf
    pairs = ((x.cpu().double(), y.cpu().double()) for x, y in zip(actual, exact, strict=True))
    return float(torch.stack([(x - y).norm() / y.norm() for x, y in pairs]).max())


def _keep_in_float32(module: torch.nn.Module, dtype: torch.dtype) -> None:
    forward = module.float().forward

    def in_float32(pixel_values: Tensor, **others: Any) -> Any:
        return forward(pixel_values.float(), **others).to(dtype)

    module.forward = in_float32


def _without_language(published: Mapping[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(dict(published))
    for part in (config, config["text_config"], config["vision_config"]):
        for key in ("quantization_config", "auto_map", "layer_types", "_attn_implementation"):
            part.pop(key, None)
    config["text_config"] |= NO_LANGUAGE
    return config


def _as_kimi_k25(config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """For still images Kimi-VL is Kimi-K2.5 under other names, and transformers has only that."""
    config["vision_config"].pop("model_type", None)
    config["model_type"] = "kimi_k25"
    config["projection_hidden_size"] = config["vision_config"]["hidden_size"]
    for name in list(tensors):
        renamed = ".".join(KIMI_VL_NAMES.get(part, part) for part in name.split("."))
        tensors[renamed] = tensors.pop(name)
