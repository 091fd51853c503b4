import base64
from urllib.parse import quote

import pytest

from chiasm.preprocessor.fetch.data_url import is_data_url, read_data_url
from chiasm.runtime.errors import InvalidRequest

FILE = bytes(range(256)) * 4
TEXT = base64.b64encode(FILE).decode()
WRAPPED = base64.encodebytes(FILE).decode()
HEAD = "data:image/png;base64,"


@pytest.mark.parametrize(
    "url",
    [
        HEAD + TEXT,
        HEAD + WRAPPED,
        HEAD + WRAPPED.replace("\n", "\r\n    "),
        HEAD + TEXT.rstrip("="),
        HEAD + base64.urlsafe_b64encode(FILE).decode(),
        HEAD + quote(TEXT, safe=""),
        f"  DATA:Image/JPG;charset=utf-8;BASE64, {TEXT} ",
        f"data:application/octet-stream;base64,{TEXT}",
        f"data:;base64,{TEXT}",
        f"data:image/png,{quote(FILE)}",
    ],
    ids=range(10),
)
def test_spellings(url):
    assert is_data_url(url.encode())
    assert read_data_url(memoryview(url.encode())) == FILE


@pytest.mark.parametrize(
    "url",
    [
        f"{HEAD}{TEXT[:40]}!!!!{TEXT[40:]}",
        HEAD + TEXT.replace("+", " "),
        f"{HEAD}b'{TEXT}'",
        HEAD + TEXT + TEXT,
        HEAD + TEXT[:41],
        HEAD + HEAD + TEXT,
        "data:image/png;base64",
    ],
    ids=range(7),
)
def test_stray_characters_are_not_dropped(url):
    with pytest.raises(InvalidRequest, match="data URL is not valid"):
        read_data_url(url.encode())
