"""Subprocesses with a deadline and a log."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

_SCRIPTS = Path(__file__).resolve().parent.parent
_TAIL_LINES = 25

Command = Sequence[str | int | Path]


class ProcessError(Exception):
    """A process failed or ran out of time. The text ends with the tail of its stderr."""


class Process:
    """A command in a process group of its own, writing to `<log>.out` and `<log>.err`."""

    def __init__(
        self,
        command: Command,
        log: Path,
        env: Mapping[str, str] | None = None,
        packages: Sequence[str] = (),
    ) -> None:
        """`packages` are folders in which Python looks before the usual ones."""
        log.parent.mkdir(parents=True, exist_ok=True)
        self._log = log
        self._stdout, self._stderr = Path(f"{log}.out"), Path(f"{log}.err")
        search_path = filter(None, [str(_SCRIPTS), *packages, os.environ.get("PYTHONPATH")])
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self.child = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(search_path), **(env or {})},
                start_new_session=True,
            )

    def stdout(self) -> str:
        return self._stdout.read_text(encoding="utf-8", errors="replace")

    def stderr(self) -> str:
        return self._stderr.read_text(encoding="utf-8", errors="replace")

    def error(self, what: str) -> ProcessError:
        lines = self.stderr().splitlines()
        return ProcessError("\n".join([f"{self._log.name} {what}", *lines[-_TAIL_LINES:]]))

    def wait_until(self, condition: Callable[[], object], timeout: float, failure: str) -> None:
        """Raises `failure` if the process ends or the time is up first."""
        deadline = time.monotonic() + timeout
        while not condition():
            if self.child.poll() is not None or time.monotonic() > deadline:
                raise self.error(failure)
            time.sleep(0.02)

    def kill(self) -> None:
        if self.child.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)
            self.child.wait()


def wait(
    processes: Sequence[Process], timeout: float, meanwhile: Callable[[], None] = lambda: None
) -> None:
    """Waits for all to succeed. The first failure ends the rest, which may be waiting for it."""
    deadline = time.monotonic() + timeout
    try:
        while True:
            running = [process for process in processes if process.child.poll() is None]
            for process in processes:
                if process.child.returncode:
                    raise process.error(f"exited with status {process.child.returncode}")
            if not running:
                return
            if time.monotonic() > deadline:
                raise running[0].error(f"did not finish in {timeout:.0f} s")
            meanwhile()
            time.sleep(0.02)
    finally:
        for process in processes:
            process.kill()


def run(command: Command, log: Path, timeout: float, env: Mapping[str, str] | None = None) -> str:
    """Runs one command and returns its stdout."""
    process = Process(command, log, env)
    wait([process], timeout)
    return process.stdout()


def module(name: str, *arguments: str | int | Path) -> Command:
    """The command that runs a module. Give its whole name, by which the tests find its source."""
    return [sys.executable, "-m", name, *arguments]
