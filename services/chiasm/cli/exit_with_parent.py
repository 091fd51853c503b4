"""The `chiasm` command, ended at once when its standard input closes, as when its parent dies."""

import os
import threading

from chiasm.cli.main import main


def _end_with_input() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_input, daemon=True).start()
    main()
