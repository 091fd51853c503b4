"""Other ways to run a decoder's engine on a CPU."""

import os
from pathlib import Path

GPU_RUNNER = {
    "PYTHONPATH": os.pathsep.join(
        [str(Path(__file__).with_name("gpu_runner")), *filter(None, [os.environ.get("PYTHONPATH")])]
    ),
    "TRITON_INTERPRET": "1",
}

_MOUNT_SHM = ["sh", "-c", 'mount -t tmpfs -o size=1g tmpfs /dev/shm && exec "$@"', "sh"]
# Prefixes for a command: with a /dev/shm of its own, and also blind to other processes.
OWN_SHM = ["unshare", "--map-root-user", "--mount", *_MOUNT_SHM]
OWN_MACHINE = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", *_MOUNT_SHM]
