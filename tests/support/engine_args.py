"""An engine's arguments, as a decoder prepares them."""

from pathlib import Path
from tempfile import mkdtemp

from chiasm.decoder.model import prepare_model
from chiasm.models.checkpoint.files import Checkpoint


def engine_args(model, scratch, settings):
    return prepare_model(Path(mkdtemp(dir=scratch)), Checkpoint(str(model)), settings).args
