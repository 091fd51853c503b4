"""The gRPC contracts keep all that the released ones had."""

import subprocess
import sys
from pathlib import Path

from tests.support.released import ROOT, unpack

BUF = Path(sys.executable).with_name("buf")


def breaking_changes(new, old):
    result = subprocess.run(
        [BUF, "breaking", new, "--against", old], capture_output=True, text=True
    )
    assert result.returncode in (0, 100), result.stderr  # buf exits with 100 for findings
    return result.stdout


def test_no_released_contract_is_broken(tmp_path):
    unpack(tmp_path, "buf.yaml", "protos")
    assert breaking_changes(ROOT / "protos", tmp_path) == ""
    # Going back would drop the fields added since, so buf does compare these two trees.
    assert "was deleted" in breaking_changes(tmp_path, ROOT / "protos")
