"""The released commit, to run beside today's code."""

import subprocess
from pathlib import Path

COMMIT = "ffbe674"
ROOT = Path(__file__).parents[2]


def unpack(folder, *paths):
    """Writes these paths of the released commit under the folder. It needs git's history."""
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", COMMIT, *paths])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def unpack_release(folder):
    """Returns the variables under which `chiasm` is the released one."""
    unpack(folder, "services")
    return {"PYTHONPATH": str(Path(folder, "services"))}
