import functools
from typing import NamedTuple

import pytest

from tests.support.any_model import reference_of
from tests.support.architectures.tiny import write_tiny


class Tiny(NamedTuple):
    folder: object
    kinds: list
    reference: object


@pytest.fixture(scope="package")
def architecture(tmp_path_factory):
    """Gives the tiny checkpoint of one of vLLM's architectures."""

    @functools.cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        kinds = write_tiny(f"{name}ForConditionalGeneration", folder)
        return Tiny(folder, kinds, reference_of(folder))

    return build
