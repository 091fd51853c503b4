"""Checks --engine-args with vLLM's parser, in another process: importing vLLM takes seconds."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from chiasm.decoder.vllm_flags import REFUSED_STATUS
from chiasm.errors import StartupError
from chiasm.launcher.settings import ServeSettings


@contextmanager
def checking_engine_args(settings: ServeSettings) -> Iterator[Callable[[], None]]:
    """Starts the check, and yields a function that waits for it and raises if it refuses.

    Any other failure of the check will be the decoder's too, which reports it better.
    """
    if not settings.engine_args.strip():
        yield lambda: None
        return
    own_flags = [f"--{name.replace('_', '-')}" for name in ServeSettings.model_fields]
    command = [sys.executable, "-P", "-m", "chiasm.decoder.engine_parser", *own_flags]
    with tempfile.TemporaryFile("w+") as arguments:  # anyone could read them on a command line
        arguments.write(settings.engine_args)
        arguments.seek(0)
        check = subprocess.Popen(
            command, stdin=arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )
    # At a low priority, so that it does not slow the decoder's own import of vLLM.
    os.setpriority(os.PRIO_PROCESS, check.pid, os.getpriority(os.PRIO_PROCESS, 0) + 10)

    @functools.cache
    def finish() -> None:
        output, _ = check.communicate()
        if check.returncode == REFUSED_STATUS:
            raise StartupError(output.strip().splitlines()[-1])

    with check:
        try:
            yield finish
        finally:
            check.kill()
