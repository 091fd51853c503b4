"""vLLM's configuration of a model, as an encoder and the proof need it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vllm import EngineArgs
from vllm.model_executor.models import registry

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.media import VideoOptions
from chiasm.models.vllm_folder import runs_own_code
from chiasm.runtime.errors import StartupError
from chiasm.runtime.settings import DeviceSettings


def inspect_classes_here() -> None:
    """To learn what a class supports, vLLM would import it in a new process, at 15 seconds each."""
    registry._LazyRegisteredModel.inspect_model_cls = lambda self: (
        registry._ModelInfo.from_model_cls(self.load_model_cls())
    )


def model_arguments(
    folder: Path, checkpoint: Checkpoint, settings: DeviceSettings
) -> dict[str, Any]:
    """The engine arguments that say which model it is, and how its processor is set."""
    options = settings.mm_processor_kwargs
    return {
        "model": str(folder),
        "trust_remote_code": runs_own_code(checkpoint, settings),
        # Preprocessors choose a video's frames.
        "mm_processor_kwargs": {
            k: v for k, v in options.items() if k not in VideoOptions.model_fields
        },
        "mm_processor_cache_gb": 0,
        "skip_mm_profiling": True,
        "use_tqdm_on_load": False,
    }


def engineless_args(
    folder: Path, checkpoint: Checkpoint, settings: DeviceSettings, dtype: str
) -> EngineArgs:
    inspect_classes_here()
    arguments = model_arguments(folder, checkpoint, settings)
    return EngineArgs(
        **arguments, dtype=dtype, enforce_eager=True, distributed_executor_backend="uni"
    )


def check_kind(config: Any) -> None:
    """Takes a ModelConfig."""
    if config.is_encoder_decoder:
        raise ValueError("it reads media by cross-attention, for which vLLM takes no embeddings")


@contextmanager
def refusing(checkpoint: Checkpoint) -> Iterator[None]:
    """Turns whatever vLLM or transformers raises about a model into one line."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise StartupError(
                f"{checkpoint.name} needs its own code; if you trust that, add --trust-remote-code"
            ) from None
        raise StartupError(f"cannot serve {checkpoint.name}: {cause(error)}") from error


def cause(error: BaseException) -> str:
    """The error in one short line, without the inputs that vLLM quotes in it."""
    text = " ".join(str(error).split())
    text = re.sub(r"^\d+ validation errors? for \w+ (Value error, )?", "", text)
    text = re.split(r" on data=| The available parameters| \[type=| Supported architectures", text)[
        0
    ]
    is_told = isinstance(error, ValueError | RuntimeError | StartupError) and text
    return (text if is_told else f"{type(error).__name__}: {text}").rstrip(".: ")[:400]
