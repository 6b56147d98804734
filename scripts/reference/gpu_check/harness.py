"""What the sections share: places, jobs in the background and the table of verdicts."""

import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from reference.expected import expected_outcomes
from reference.files import write_json
from reference.gpu_check.models import Models
from reference.processes import Command, ProcessError
from reference.product import Product
from reference.shapes import Json

Outcomes = Future[list[Json]]

_COMPARED = ("prompt_tokens", "logits_sha256", "completion_tokens", "result")


class CheckError(Exception):
    """The product ran, but broke a promise."""


@dataclass(frozen=True)
class Verdict:
    name: str
    passed: bool
    detail: str


class Harness:
    def __init__(
        self, product: Product, out: Path, scratch: Path, timeout: float, only: Sequence[str]
    ) -> None:
        self.product = product
        self.device = product.device
        self.out = out
        self.logs = out / "logs"
        self.scratch = scratch
        self.timeout = timeout
        self.models = Models(scratch, self.logs, self.device, timeout)
        self.verdicts: list[Verdict] = []
        self.figures: Json = {}
        self._only = only
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(max_workers=64)
        self._jobs: list[Outcomes] = []

    def wants(self, model: str) -> bool:
        return not self._only or any(fnmatch(model, pattern) for pattern in self._only)

    def check(self, name: str, body: Callable[..., str], *arguments: object) -> None:
        """Records a pass with the text that `body` returns, or a failure if it raises."""
        try:
            self._record(Verdict(name, True, body(*arguments)))
        except Exception as error:
            self.fail(name, error)

    def fail(self, name: str, error: BaseException) -> None:
        detail = f"{error}"
        if not isinstance(error, CheckError | ProcessError):
            detail = f"{error!r}\n{''.join(traceback.format_exception(error))}"
        self._record(Verdict(name, False, detail))

    def _record(self, verdict: Verdict) -> None:
        """Prints and saves at once, so a run that is cut short still tells what it found."""
        with self._lock:
            self.verdicts.append(verdict)
            word = "PASS" if verdict.passed else "FAIL"
            elapsed = time.monotonic() - self._started
            print(f"[{elapsed:4.0f} s] {word} {verdict.name}: {verdict.detail}", flush=True)
            verdicts = [vars(each) for each in self.verdicts]
            write_json(self.out / "results.json", {"verdicts": verdicts, **self.figures})

    def product_for(self, numerics: str, step_timeout: int = 120) -> Product:
        """For runs that share the card with many others, and so may be slow."""
        return self.product.with_options("--numerics", numerics, "--step-timeout", step_timeout)

    def transformers(self, name: str, tasks: Sequence[Path], ranks: int) -> Outcomes:
        """Starts the reference in the background."""
        log = self.logs / f"{name}-transformers"

        def job() -> list[Json]:
            outcomes = expected_outcomes(tasks, ranks, self.device, log, self.timeout)
            write_json(Path(f"{log}.json"), outcomes)
            return outcomes

        return self._start(job)

    def launch(
        self,
        name: str,
        tasks: Sequence[Path],
        ranks: int,
        mode: str,
        numerics: str = "reference",
        options: Command = (),
    ) -> list[Json]:
        product = self.product_for(numerics).with_options(*options)
        launch = product.run_tasks(tasks, ranks, mode, self.logs / name, self.timeout)
        if launch.report["restarts"]:
            raise CheckError(f"{name} took {launch.report['restarts']} restarts")
        return launch.outcomes

    def start_launch(
        self,
        name: str,
        tasks: Sequence[Path],
        ranks: int,
        mode: str,
        numerics: str = "reference",
        options: Command = (),
    ) -> Outcomes:
        return self._start(lambda: self.launch(name, tasks, ranks, mode, numerics, options))

    def _start(self, job: Callable[[], list[Json]]) -> Outcomes:
        future = self._pool.submit(job)
        self._jobs.append(future)
        return future

    def wait_for_jobs(self) -> None:
        """A failed comparison may have left its other half running."""
        wait(self._jobs)


def same_outcomes(actual: Outcomes, expected: Outcomes) -> str:
    return compare_outcomes(actual.result(), expected.result())


def compare_outcomes(outcomes: list[Json], expected: list[Json]) -> str:
    """Compares every task of `outcomes` with the same task in `expected`."""
    by_task = {outcome["task"]: outcome for outcome in expected}
    differences = []
    for outcome in outcomes:
        keys = [key for key in _COMPARED if outcome[key] != by_task[outcome["task"]][key]]
        if keys:
            differences.append(f"  {Path(outcome['task']).stem}: {', '.join(keys)}")
    if differences:
        summary = f"{len(differences)} of {len(outcomes)} tasks differ"
        raise CheckError("\n".join([summary, *differences]))
    return f"{len(outcomes)} tasks bit-equal"
