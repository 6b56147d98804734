"""Lets processes warm up side by side, and then be timed one at a time.

A process makes a file once it is warm, and goes on when that file is removed.
"""

import os
import time
from collections.abc import Mapping
from pathlib import Path

from reference import processes

_PARENT = os.getppid()


def wait_at(gate: Path) -> None:
    gate.touch()
    while gate.exists() and os.getppid() == _PARENT:
        time.sleep(0.1)


class Gated:
    """Starts a command that takes `--gate FILE`."""

    def __init__(
        self,
        command: processes.Command,
        gate: Path,
        log: Path,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._gate = gate
        self._process = processes.Process([*command, "--gate", gate], log, env)

    def wait_until_warm(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not self._gate.exists() and self._process.child.poll() is None:
            if time.monotonic() > deadline:
                self._process.kill()
            time.sleep(0.05)

    def finish(self, timeout: float) -> str:
        """Opens the gate, and returns the last line that the process prints."""
        self._gate.unlink(missing_ok=True)
        processes.wait([self._process], timeout)
        return self._process.stdout().splitlines()[-1]
