"""Ways to learn early that vLLM refuses --engine-args, or the model. Each raises the reason."""

import functools
import os
import subprocess
import sys
import time

from chiasm.decoder.engine.vllm_flags import REFUSED_STATUS
from chiasm.encoder.settings import EncoderOptions
from chiasm.runtime.errors import StartupError
from chiasm.runtime.settings import CPU_OPERATORS
from chiasm.tools.launcher.children import SERVE_FLAGS, environment_for
from chiasm.tools.launcher.processes import Child
from chiasm.tools.launcher.settings import ServeSettings

POLL_INTERVAL_S = 0.25


@functools.cache
def check_in_new_process(engine_args: str) -> None:
    """Costs an import of vLLM, so it is for when a decoder would start only after a long wait.

    Any other failure of the check will be the decoder's too, which reports it better.
    """
    if not engine_args.strip():
        return
    command = [sys.executable, "-P", "-m", "chiasm.decoder.engine.parser", *SERVE_FLAGS]
    env = os.environ | {CPU_OPERATORS: "1"}  # vLLM's parser needs a platform, and any will do
    # By standard input, since anyone could read the arguments on a command line.
    check = subprocess.run(command, input=engine_args, capture_output=True, text=True, env=env)
    if check.returncode == REFUSED_STATUS:
        raise StartupError(check.stdout.strip().splitlines()[-1])


def check_split(settings: ServeSettings) -> None:
    """Runs `chiasm check`, which fetches no weights."""
    command = [sys.executable, "-P", "-m", "chiasm", "check", settings.model]
    env = environment_for(settings, EncoderOptions, {})
    check = subprocess.run(command, capture_output=True, text=True, env=env)
    if check.returncode and (complaint := check.stderr.strip().rpartition("\n")[2]).startswith(
        "chiasm: "
    ):
        raise StartupError(complaint.removeprefix("chiasm: "))


def wait_for_check_by(decoder: Child) -> None:
    """A decoder parses its arguments before it answers its first probe."""
    while decoder.process.poll() is None:
        if decoder.is_alive():
            return
        time.sleep(POLL_INTERVAL_S)
    decoder.reader.join(timeout=1)
    if decoder.complaint:
        raise StartupError(decoder.complaint)
