"""Files in the engine's folder, by which a decoder and its engine's processes inform each other."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel

NOTES = "chiasm_engine.json"
TOWER_TENSORS = "chiasm_tower.json"  # from a worker: the tensors that encoders read
PROBLEM = "chiasm_problem.json"  # from a worker: why the model did not load


class Notes(BaseModel):
    tokenizer_file: str
    end_token_ids: tuple[int, ...]
    weight_bytes: int
    adapters: dict[str, tuple[str, ...]]  # the layers that each changes
    # For a tuned family:
    max_unit_rows: int = 0
    converter: str = ""

    @classmethod
    def of(cls, config: Any) -> "Notes | None":
        """Takes a ModelConfig. A draft model with a folder of its own has none."""
        path = Path(config.model, NOTES)
        return cls.model_validate_json(path.read_bytes()) if path.is_file() else None


def leave(folder: str, name: str, value: object) -> None:
    """Writes a file whole, since several workers may write it at once."""
    draft = Path(folder, f"{name}.{os.getpid()}")
    draft.write_text(json.dumps(value))
    draft.replace(Path(folder, name))


def read(folder: Path, name: str) -> Any:
    return json.loads((folder / name).read_bytes()) if (folder / name).is_file() else None
