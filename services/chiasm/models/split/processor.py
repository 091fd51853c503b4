"""vLLM's processor, given one unit at a time."""

import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import nested_tensors_equal

from chiasm.models.generic.media import kind_of
from chiasm.models.generic.profile import Modality
from chiasm.models.split.config import cause
from chiasm.models.split.fields import dump_fields
from chiasm.runtime.errors import InvalidRequest
from chiasm.wire.types import Layout, Run, Splice, UnitShape


class Item(NamedTuple):
    shape: UnitShape
    data: NDArray[np.uint8]  # its bytes

    @classmethod
    def blank(cls, shape: UnitShape) -> "Item":
        return cls(shape, np.zeros(shape.num_bytes, np.uint8))

    @classmethod
    def noise(cls, shape: UnitShape) -> "Item":
        random = np.random.default_rng(shape.num_bytes)
        if shape.samples:
            return cls(shape, random.uniform(-0.5, 0.5, shape.samples).astype("f4").view(np.uint8))
        return cls(shape, random.integers(0, 256, shape.num_bytes, np.uint8))


class Processed(NamedTuple):
    layout: Layout  # of one unit, whose splice lacks its width
    tensors: Any  # vLLM's MultiModalKwargsItem


class Processor:
    def __init__(self, config: Any) -> None:
        """Takes a ModelConfig."""
        self._processor = MULTIMODAL_REGISTRY.create_processor(config)
        self._lock = threading.Lock()  # processors change their tokenizer's settings as they go
        self._in_chunks = "vision_chunk" in self._processor.info.supported_mm_limits
        self.info = self._processor.info
        self.tokenizer = self.info.get_tokenizer()

    @property
    def limits(self) -> Mapping[str, int | None]:
        """The most items in a prompt, by kind. Kimi's chunks are given only images."""
        return {"image": None} if self._in_chunks else dict(self.info.supported_mm_limits)

    def dummy_text(self, kind: str) -> str:
        counts = {"vision_chunk" if self._in_chunks else kind: 1}
        return str(self._processor.dummy_inputs.get_dummy_text(counts))

    def run(self, text: str, items: Sequence[Item]) -> Any:
        """What vLLM makes of a prompt that has a marker for each item."""
        data: dict[str, list[Any]] = {}
        for item in items:
            data.setdefault(kind_of(item.shape), []).append(_decoded(item))
        if self._in_chunks:
            chunks = [{"type": "image", "image": image, "uuid": None} for image in data["image"]]
            data = {"vision_chunk": chunks}
        # Keys would be hashes of the pixels, and nothing reads them.
        keys = {name: [str(n) for n in range(len(values))] for name, values in data.items()}
        options = json.loads(items[0].shape.recipe)["options"]
        with self._lock:
            tokens = self.tokenizer.encode(text, add_special_tokens=False)
            return self._processor(tokens, self.info.parse_mm_data(data), keys, options)

    def process(self, item: Item, modality: Modality) -> Processed:
        """The item alone, in a prompt that is only its marker."""
        result = self.run(modality.marker, [item])
        ((name, (place,)),) = result["mm_placeholders"].items()
        (tensors,) = result["mm_kwargs"][name]
        tokens = list(result["prompt_token_ids"])
        takes_rows = row_mask(place, len(tokens))

        first, end = 0, len(tokens)
        with self._lock:
            decode = self.tokenizer.decode
            while (
                modality.loose_edges and not takes_rows[first] and decode(tokens[first]).isspace()
            ):
                first += 1
            while (
                modality.loose_edges
                and not takes_rows[end - 1]
                and decode(tokens[end - 1]).isspace()
            ):
                end -= 1
            texts = (decode(tokens[:first]), decode(tokens[end:]))
        pairs = groupby(zip(tokens[first:end], takes_rows[first:end], strict=True))
        runs = tuple(Run(token, len([*equal]), is_row) for (token, is_row), equal in pairs)
        start, stop = max(place.offset, first), min(place.offset + place.length, end)
        splice = Splice(runs, start - first, stop - start, name, 0, dump_fields(tensors))
        shape = replace(item.shape, num_rows=splice.num_rows, splice=splice)
        return Processed(Layout(texts, (shape,)), tensors)

    def layout(self, shape: UnitShape, modality: Modality) -> Layout:
        """The layout of every item of this shape. Raises InvalidRequest if there is none."""
        kind = kind_of(shape)
        try:
            blank = self.process(Item.blank(shape), modality)
            is_cut_short = kind == "audio" and self._ignores_the_end(shape, modality, blank)
        except Exception as error:  # processors raise nearly anything for a size that they refuse
            problem = f"The model's processor refuses this {kind}: {cause(error)}."
            raise InvalidRequest(problem, code=f"invalid_{kind}") from None
        if is_cut_short:
            raise InvalidRequest(
                "The audio is longer than this model hears, and its end would be lost. "
                "Send it in parts; many models take 30 seconds each.",
                code="audio_too_long",
            )
        return blank.layout

    def _ignores_the_end(self, shape: UnitShape, modality: Modality, silence: Processed) -> bool:
        """Whether noise in a silent sound's last half second changes nothing."""
        sound, tail = Item.blank(shape), json.loads(shape.recipe)["rate"] // 2
        noise = Item.noise(replace(shape, samples=min(tail, shape.samples))).data
        sound.data[-len(noise) :] = noise
        heard = self.process(sound, modality).tensors.get_data()
        return all(nested_tensors_equal(v, heard[k]) for k, v in silence.tensors.get_data().items())


def row_mask(place: Any, num_tokens: int) -> list[bool]:
    """For each token of a prompt, whether this PlaceholderRange gives it a row."""
    mask = torch.zeros(num_tokens, dtype=torch.bool)
    rows = True if place.is_embed is None else place.is_embed
    mask[place.offset : place.offset + place.length] = rows
    return list(mask.tolist())


def _decoded(item: Item) -> Any:
    shape, recipe = item.shape, json.loads(item.shape.recipe)
    if recipe["kind"] == "audio":
        return item.data.view(np.float32), recipe["rate"]
    frames = item.data.reshape(shape.frames, shape.height, shape.width, 3)
    if recipe["kind"] == "image":
        return Image.fromarray(frames[0])
    return frames, recipe["metadata"] | {"do_sample_frames": False, "video_backend": "pyav"}
