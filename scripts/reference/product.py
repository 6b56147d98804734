"""Runs tasks through `crynux-launch`."""

import importlib.util
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from reference.files import read_json
from reference.processes import Command, Process, wait
from reference.rank_memory import RankMemory
from reference.shapes import Json

RELEASE_BINARIES = Path(__file__).resolve().parents[2] / "target" / "release"


@dataclass(frozen=True)
class Launch:
    report: Json
    # Per task, with the keys that `reference.expected` uses.
    outcomes: list[Json]


@dataclass(frozen=True)
class Product:
    binaries: Path
    device: str
    # What comes before and after every command line.
    wrapper: Command = ()
    options: Command = ()

    def with_options(self, *options: str | int | Path) -> "Product":
        return replace(self, options=[*self.options, *options])

    def start(self, arguments: Command, log: Path) -> Process:
        """The ranks load the same libtorch as this Python."""
        torch = importlib.util.find_spec("torch")
        if torch is None or torch.origin is None:
            raise ModuleNotFoundError("this Python has no torch")
        libraries = [str(Path(torch.origin).parent / "lib"), os.environ.get("LD_LIBRARY_PATH")]
        command = [*self.wrapper, self.binaries / "crynux-launch", *arguments, *self.options]
        command += ["--device", self.device]
        return Process(command, log, {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries))})

    def run_tasks(
        self,
        tasks: Sequence[Path],
        ranks: int,
        mode: str,
        log: Path,
        timeout: float,
        memory: RankMemory | None = None,
        devices: int | None = None,
        meanwhile: Callable[[Process], None] = lambda _: None,
    ) -> Launch:
        """Runs the tasks in one launch. `mode` is spelled as in a report, which must confirm it.

        `devices` is a launcher's number of them, where that is not a group's `ranks`.
        """
        results, report_file = Path(f"{log}-results"), Path(f"{log}-report.json")
        # What an earlier run left must not pass for this one's.
        shutil.rmtree(results, ignore_errors=True)
        report_file.unlink(missing_ok=True)
        arguments: list[str | int | Path] = ["run", "--digest", "--report", report_file]
        arguments += ["--output-dir", results, "--ranks", devices or ranks]
        arguments += ["--mode", mode.replace("_", "-")]
        arguments += [word for task in tasks for word in ("--task", str(task))]
        if self.device == "cpu":
            arguments += ["--threads", 1]
        elif ranks > 1:
            arguments.append("--share-gpu")
        process = self.start(arguments, log)

        def watch() -> None:
            if memory:
                memory.sample(process.child.pid)
            meanwhile(process)

        wait([process], timeout, watch)

        # The bits would be right, and the kernels unchecked.
        if "without fused kernels" in process.stderr():
            raise process.error("ran without its fused kernels")
        report = read_json(report_file)
        if (report["mode"], report["world_size"]) != (mode, ranks):
            raise process.error(f"ran as {report['mode']} on {report['world_size']} ranks")
        several = len(tasks) > 1
        outcomes = []
        for index, figures in enumerate(report["tasks"] if several else [report]):
            result = results / (f"{index}/0.json" if several else "0.json")
            outcomes.append({**figures, "task": str(tasks[index]), "result": result.read_text()})
        return Launch(report, outcomes)
