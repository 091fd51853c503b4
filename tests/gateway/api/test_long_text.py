import gc
import json
import re
import sys

from chiasm.gateway.api.long_text import BLOCK_BYTES, ElidedJson


def restored(text):
    elided = ElidedJson(json.dumps(text).encode())
    assert len(elided.json) < len(text)
    return elided.restore(json.loads(elided.json))


def test_restoring_a_body_leaves_no_objects_behind():
    text, count = "data:;base64," + "A" * 4 * BLOCK_BYTES, 300
    re.purge()  # a full cache of patterns would hide new ones
    gc.collect()
    before = sys.getallocatedblocks()
    for _ in range(count):
        assert restored(text) == text
    gc.collect()
    assert sys.getallocatedblocks() - before < count / 2


def test_text_that_looks_like_a_placeholder_stays_as_it_is():
    lookalike = f"<{'0' * 32}:0>"
    text = f"{lookalike} {'A' * 4 * BLOCK_BYTES} 7> {'B' * 4 * BLOCK_BYTES}{lookalike}"
    assert restored(text) == text
