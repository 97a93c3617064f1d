"""The `jaxlm` command, which also notes each part of a batch that it reads, and may signal itself at one."""

import os
import signal
import sys

from jaxlm.cli import main
from jaxlm.data.mixture import Mixture
from jaxlm.storage import places

read_part = Mixture.part


def watched(mixture, step, part, parts):
    print(f"read part {part} of {parts}", file=sys.stderr)
    if str(step) == os.environ.get("TERMINATE_AT"):
        os.kill(os.getpid(), signal.SIGTERM)
    return read_part(mixture, step, part, parts)


if __name__ == "__main__":
    Mixture.part = watched
    places.HELD_BYTES = 0  # so that a tiny store in a bucket is read as a large one is
    main()
