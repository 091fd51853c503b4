"""What transformers' processors make of a conversation: its token ids and its patches."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import tiktoken
import torch
import transformers
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional
from transformers.utils.chat_template_utils import render_jinja_template

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.native.kimi.tokenizer import SPLIT_PATTERN, VOCABULARY_FILE

Messages = Sequence[Mapping[str, Any]]


def load_reference_inputs(checkpoint: Checkpoint) -> "ProcessorInputs | KimiInputs":
    is_kimi = checkpoint.config["model_type"].startswith("kimi")
    return KimiInputs(checkpoint) if is_kimi else ProcessorInputs(checkpoint)


class ProcessorInputs:
    """A family whose whole processor transformers has, in the form that resizes with Pillow."""

    max_level_error = 0.02  # on average, in levels of 255

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._processor = transformers.AutoProcessor.from_pretrained(
            checkpoint.folder, trust_remote_code=False
        )
        kind = getattr(transformers, f"{type(self._processor.image_processor).__name__}Pil")
        self.images = self._processor.image_processor = kind.from_pretrained(checkpoint.folder)

    def token_ids(self, messages: Messages, images: Sequence[Image]) -> list[int]:
        text = self._processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = self._processor(text=text, images=list(images), return_tensors="pt")
        return list(inputs["input_ids"][0].tolist())

    def patches(self, image: Image, size: int) -> Tensor:
        """[patches, 3 * size * size], in reading order and without those that only pad."""
        inputs = self.images([image], return_tensors="pt")
        pixels: Tensor = inputs["pixel_values"]
        if "image_grid_thw" in inputs:  # Qwen's come square by square, and each twice
            side, (_, rows, columns) = self.images.merge_size, inputs["image_grid_thw"][0].tolist()
            squares = pixels.view(rows // side, columns // side, side, side, 3, -1, size * size)
            return squares[..., 0, :].transpose(1, 2).reshape(rows * columns, -1)
        patches = functional.unfold(pixels.flatten(0, -4), size, stride=size).mT.flatten(0, 1)
        if "pixel_mask" in inputs:  # Aria's
            return patches[functional.max_pool2d(inputs["pixel_mask"].float(), size).flatten() > 0]
        return patches


class KimiInputs:
    """Kimi publishes its processor as remote code, which is never run. These are its parts."""

    max_level_error = 0.2  # transformers resizes Kimi's images with torchvision alone

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        settings = checkpoint.image_settings()
        settings = settings.get("media_proc_cfg", settings)
        side = settings.get("patch_limit_on_one_side", 512)
        self.images = transformers.Kimi_K25ImageProcessor(
            max_patches=settings.get("in_patch_limit") or settings["in_token_limit"],
            size={"max_height": side, "max_width": side},
            **{key: settings[key] for key in ("patch_size", "image_mean", "image_std")},
        )

    def token_ids(self, messages: Messages, images: Sequence[Image]) -> list[int]:
        (text,), _ = render_jinja_template(
            [messages], chat_template=self._checkpoint.chat_template(), add_generation_prompt=True
        )
        grids = self.images(list(images), return_tensors="pt")["image_grid_thw"]
        counts = iter((grids.prod(1) // self.images.merge_size**2).tolist())
        pad = self._checkpoint.config["media_placeholder_token_id"]
        return [t for t in self._encode(text) for _ in range(next(counts) if t == pad else 1)]

    def patches(self, image: Image, size: int) -> Tensor:
        return torch.flatten(self.images([image], return_tensors="pt")["pixel_values"], 1)

    def _encode(self, text: str) -> Sequence[int]:
        checkpoint = self._checkpoint
        if not checkpoint.has(VOCABULARY_FILE):
            file = str(checkpoint.folder / "tokenizer.json")
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=file)
            return list(tokenizer.encode(text, add_special_tokens=False))
        words = checkpoint.read(VOCABULARY_FILE).split()
        named = checkpoint.json("tokenizer_config.json")["added_tokens_decoder"]
        return tiktoken.Encoding(
            "kimi",
            pat_str=SPLIT_PATTERN,
            mergeable_ranks=dict(
                zip(map(base64.b64decode, words[::2]), map(int, words[1::2]), strict=True)
            ),
            special_tokens={token["content"]: int(number) for number, token in named.items()},
        ).encode(text, allowed_special="all")
