"""The released commit, to run beside today's code."""

import subprocess
from pathlib import Path

COMMIT = "ffbe674"
ROOT = Path(__file__).parents[2]


def unpack_release(folder):
    """Returns the variables under which `chiasm` is the released one. It needs git's history."""
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", COMMIT, "services"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return {"PYTHONPATH": str(Path(folder, "services"))}
