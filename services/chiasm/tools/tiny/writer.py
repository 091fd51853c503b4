"""Writes a tiny checkpoint. It needs no torch, so it also runs in the small image."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chiasm.models.checkpoint.files import INDEX, SINGLE_SHARD, Checkpoint
from chiasm.models.checkpoint.shapes import Shapes
from chiasm.models.registry import load_native
from chiasm.runtime.digest import digest
from chiasm.runtime.errors import StartupError
from chiasm.tools.tiny.common import TinyModel

# Sharper attention and logits than a plain initialisation gives, so that an answer depends on the
# image and its positions, and the likeliest token is seldom a near tie.
GAINS = {"q_proj": 2.0, "q_b_proj": 2.0, "wqkv": 1.5, "lm_head": 4.0}
TABLES = ("embed_tokens", "pos_emb", "position_embedding", ".query")


def write_tiny_model(model: TinyModel, folder: Path, seed: int = 0) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise StartupError(f"{folder} is not empty, and might hold a real model")
        for name, content in model.files.items():
            text = content if isinstance(content, str) else json.dumps(content, indent=1)
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise StartupError(f"cannot write to {folder}: {error.strerror}") from None
    family = load_native(Checkpoint(str(folder)))
    shapes = family.vision.tensors | family.language.tensors() | model.unused
    if model.shard is None:
        _write_shard(folder / SINGLE_SHARD, shapes, shapes, model.dtype, seed)
        return
    count = max(map(model.shard, shapes))
    files = {name: f"model-{model.shard(name):05}-of-{count:05}.safetensors" for name in shapes}
    total_size = 0
    for file in set(files.values()):
        own = {name: shape for name, shape in shapes.items() if files[name] == file}
        total_size += _write_shard(folder / file, own, shapes, model.dtype, seed)
    index = {"metadata": {"total_size": total_size}, "weight_map": files}
    (folder / INDEX).write_text(json.dumps(index, indent=1))


def _write_shard(path: Path, own: Shapes, shapes: Shapes, dtype: str, seed: int) -> int:
    """Writes a safetensors file by hand: the small image lacks the library, and its numpy writer
    has no bfloat16. Returns the tensors' size in bytes."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    payloads, size = [], 0
    for name, shape in own.items():
        values = _values(name, shapes, seed)
        kind = "I32" if values.dtype == np.int32 else dtype
        if kind == "BF16":
            values = (values.view(np.uint32) >> 16).astype(np.uint16)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [size, size + values.nbytes]}
        payloads.append(values)
        size += values.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, *(p.data for p in payloads)])
    return size


def _values(name: str, shapes: Mapping[str, tuple[int, ...]], seed: int) -> NDArray[Any]:
    shape = shapes[name]
    random = np.random.default_rng(list(digest(str(seed), name)))
    if name.endswith("weight_packed"):
        return random.integers(-(2**31), 2**31, shape, dtype=np.int32)
    if name.endswith("weight_shape"):
        outputs, words = shapes[name.replace("_shape", "_packed")]
        return np.array([outputs, words * 8], dtype=np.int32)
    if name.endswith("weight_scale"):
        return random.uniform(0.01, 0.03, shape).astype(np.float32)
    values = random.standard_normal(shape, dtype=np.float32)
    if len(shape) == 1:  # a norm's weight, or a bias
        mean = 1 if name.endswith(".weight") else 0
        return values * np.float32(0.1) + np.float32(mean)
    if any(table in name for table in TABLES):
        return values * np.float32(0.5)
    inputs = shape[1] if len(shape) < 4 else np.prod(shape[1:])
    gain = next((gain for part, gain in GAINS.items() if part in name), 1.0)
    return values * np.float32(gain / np.sqrt(inputs))
