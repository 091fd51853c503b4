"""The chart takes each block of values in the manual, and each changes what is installed."""

import re

import pytest
import yaml

from tests.support import manual
from tests.support.chart import render

pytestmark = pytest.mark.kubernetes

OTHER_FILES = re.compile(r"# \w+\.yaml|decoder_peers")


@pytest.mark.parametrize(
    "block",
    [block for block in manual.blocks("yaml") if not OTHER_FILES.search(block)],
    ids=lambda block: block.partition(":")[0],
)
def test_values_to_copy(block):
    assert render(values=yaml.safe_load(block)) != render()
