import functools
from contextlib import ExitStack

import pytest

from tests.support.scripted import scripted_stack


@pytest.fixture(scope="package")
def scripted(tiny):
    """Gives a family's real gateway, preprocessor and encoder, over a scripted decoder."""
    with ExitStack() as running:
        start = functools.cache(lambda family: running.enter_context(scripted_stack(tiny(family))))

        def reset(family):
            start(family).decoder.says("ok")
            return start(family)

        yield reset


@pytest.fixture
def k25(scripted):
    return scripted("kimi-k2.5")


@pytest.fixture
def smol(scripted):
    return scripted("smolvlm")
