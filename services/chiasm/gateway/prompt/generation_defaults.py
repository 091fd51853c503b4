"""Default sampling parameters, from generation_config.json and the flags that override it."""

from typing import Any

from pydantic import BaseModel, Field, ValidationError

from chiasm.gateway.settings import GatewayOptions
from chiasm.models.checkpoint.files import Checkpoint, ModelFiles
from chiasm.runtime.errors import StartupError

FILE = "generation_config.json"


class GenerationDefaults(BaseModel):
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    max_new_tokens: int | None = Field(None, ge=1, lt=2**31)  # a limit on every answer


def load_generation_defaults(checkpoint: Checkpoint, options: GatewayOptions) -> GenerationDefaults:
    overrides = options.override_generation_config
    if unknown := overrides.keys() - GenerationDefaults.model_fields.keys():
        raise StartupError(
            f"--override-generation-config cannot set {', '.join(sorted(unknown))}; "
            f"it takes {', '.join(GenerationDefaults.model_fields)}"
        )
    saved: dict[str, Any] = {}
    if options.generation_config == "auto":
        # Ignore the checkpoint's max_new_tokens: it suits its authors' examples, and would cut
        # answers short.
        saved = checkpoint.json(FILE, optional=True) | {"max_new_tokens": None}
    elif options.generation_config != "vllm":
        saved = ModelFiles(options.generation_config).json(FILE)
    if saved.get("do_sample") is False:
        saved["temperature"] = 0
    try:
        return GenerationDefaults.model_validate(saved | overrides)
    except ValidationError as error:
        first = error.errors()[0]
        name = first["loc"][0]
        source = "--override-generation-config" if name in overrides else FILE
        raise StartupError(f"{name} in {source}: {first['msg']}") from None
