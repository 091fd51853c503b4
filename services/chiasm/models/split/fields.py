"""An item's small tensors as JSON, which is how they travel from an encoder to a decoder."""

import json
from typing import Any

import torch
from vllm.multimodal.inputs import MultiModalBatchedField, MultiModalFieldElem, MultiModalKwargsItem

MAX_VALUES = 4096  # in a field that vLLM keeps on the CPU; a larger one is a tower's mask
MAX_COUNTS = 16  # in another field of integers, which may be a grid that is not marked


def dump_fields(item: MultiModalKwargsItem) -> str:
    small = {name: _dump(field.data) for name, field in item.items() if _is_small(field)}
    return json.dumps(small, sort_keys=True)


def load_fields(text: str) -> MultiModalKwargsItem:
    # Fields that stay on the CPU reach the workers even for spans that the prefix cache covers.
    kind = MultiModalBatchedField(keep_on_cpu=True)
    values = json.loads(text, object_hook=_as_tensor)
    return MultiModalKwargsItem({name: MultiModalFieldElem(v, kind) for name, v in values.items()})


def _is_small(field: MultiModalFieldElem) -> bool:
    if not isinstance(data := field.data, torch.Tensor):
        return bool(field.field.keep_on_cpu)
    if field.field.keep_on_cpu:
        return data.numel() <= MAX_VALUES
    return data.numel() <= MAX_COUNTS and data.dtype in (torch.int32, torch.int64)


def _dump(data: Any) -> Any:
    if isinstance(data, torch.Tensor):
        return {"tensor": data.tolist(), "dtype": str(data.dtype).removeprefix("torch.")}
    return list(map(_dump, data)) if isinstance(data, list | tuple) else data


def _as_tensor(value: dict[str, Any]) -> Any:
    if value.keys() != {"tensor", "dtype"}:
        return value
    return torch.tensor(value["tensor"], dtype=getattr(torch, value["dtype"]))
