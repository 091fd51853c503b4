"""A prompt with its spans, as vLLM takes it from a processor."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from vllm.inputs.engine import mm_input, tokens_input
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

from chiasm.decoder.staging.spans import PromptUnit, span_grid
from chiasm.models.family import Family, NativeFamily
from chiasm.models.split.fields import load_fields
from chiasm.wire.messages import read_splice
from chiasm.wire.v1 import decoder_pb2 as pb


def engine_prompt(
    start: pb.GenerateStart, units: Mapping[bytes, PromptUnit], family: Family
) -> Any:
    """The spans must have been checked."""
    token_ids, salt = start.token_ids[:], start.cache_salt or None
    if not start.spans:
        return tokens_input(token_ids, cache_salt=salt)
    fields: dict[str, list[Any]] = {}
    names: dict[str, list[str]] = {}
    places: dict[str, list[PlaceholderRange]] = {}
    load = cache(load_fields)
    for span in start.spans:
        if isinstance(family, NativeFamily):
            modality, small = "image", _grid_fields(span, family.language.grid_scale)
        else:
            modality, small = span.splice.modality, span.splice.fields
        fields.setdefault(modality, []).append(load(small))
        names.setdefault(modality, []).append(units[span.unit_key].name)
        places.setdefault(modality, []).append(_place(span))
    return mm_input(token_ids, MultiModalKwargsItems(fields), names, places, cache_salt=salt)


def _grid_fields(span: pb.Span, scale: int) -> str:
    """To Qwen's class, each of our units is an image, even a pair of a clip's frames."""
    grid = [1, *(side * scale for side in span_grid(span))]
    return json.dumps({"image_grid_thw": {"tensor": grid, "dtype": "int64"}} if scale else {})


def _place(span: pb.Span) -> PlaceholderRange:
    if not (splice := read_splice(span.splice)):
        return PlaceholderRange(span.offset, span.num_rows)
    _, counts, takes_rows = torch.tensor(splice.runs).T
    mask = takes_rows.bool().repeat_interleave(counts)[splice.start :][: splice.length]
    return PlaceholderRange(span.offset + splice.start, splice.length, None if mask.all() else mask)
