"""The gateway hashes a data: URL's file itself, and must get what the base64 module gets."""

import base64
import random

import pytest
from blake3 import blake3

from chiasm.gateway.media.data_files import STEP_CHARS, data_file

STEP_BYTES = STEP_CHARS // 4 * 3


@pytest.mark.parametrize("media_type", ["image/png", "application/pdf", ""])
@pytest.mark.parametrize("size", [0, 1, STEP_BYTES - 1, STEP_BYTES, 2 * STEP_BYTES + 2])
def test_the_hash_and_the_chunks_are_the_files(media_type, size):
    content = random.Random(size).randbytes(size)
    file = data_file(f"data:{media_type};base64,{base64.b64encode(content).decode()}")
    assert (file.hash, file.num_bytes) == (blake3(content).digest(), size)
    assert b"".join(file.chunks()) == content


OTHER_SPELLINGS = {
    "a web address": "https://example.com/data:image/png;base64,AAAA",
    "frames": "data:video/jpeg;base64,AAAA",
    "no base64": "data:text/plain,AAAA",
    "wrapped": "data:image/png;base64,AAAA\nAAAA",
    "unpadded": "data:image/png;base64,AAA",
    "not ASCII": "data:image/png;base64,AAAé",
    "padded at the end of a step": f"data:image/png;base64,{'A' * (STEP_CHARS - 1)}=AAAA",
}


@pytest.mark.parametrize("spelling", OTHER_SPELLINGS)
def test_anything_but_plain_base64_is_left_to_a_preprocessor(spelling):
    assert data_file(OTHER_SPELLINGS[spelling]) is None
