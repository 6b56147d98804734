"""Every format gives one digest on 1, 2 and 3 ranks, and the logits of its dequantised weights."""

import json
import os
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from reference import processes
from reference.gpu_check.harness import CheckError, Harness
from reference.quantized.runs import Answer, answer
from reference.tasks import text_of

_CHECKPOINTS = (
    "fp8-block",
    "modelopt",
    "compressed-integers",
    "compressed-floats",
    "awq",
    "gptq",
    "gptq-desc-act",
    "mxfp4",
)
# The largest relative errors of the logits. A wrong kernel gives about 1.
_ROUNDING_ERROR = 0.06
# Four bits leave little of a random model's logits, so only their digests are compared.
_OPTIONS = {"--quantize int8": 0.2, "--quantize int4": None, "--kv-cache fp8": 0.1}
# More rows than any kernel for decoding takes.
_PROMPT_BYTES = 100
_STEPS = 9
_RANKS = (1, 2, 3)


@dataclass(frozen=True)
class Case:
    model: Path
    options: list[str]
    # What transformers runs.
    plain: Path
    largest_error: float | None


def cases(harness: Harness) -> dict[str, Case]:
    models = harness.models.quantized(_CHECKPOINTS)
    plain = models / "plain"
    found = {
        name: Case(models / name, [], models / f"{name}-dequantized", _ROUNDING_ERROR)
        for name in _CHECKPOINTS
    }
    for options, error in _OPTIONS.items():
        words = options.split()
        found[f"plain-{words[1]}"] = Case(plain, words, plain, error)
    return found


def _launch(harness: Harness, name: str, case: Case, ranks: int) -> Answer:
    product = harness.product.with_options(*case.options, "--step-timeout", 120)
    product = product.with_options("--prompt", text_of(_PROMPT_BYTES), "--max-new-tokens", _STEPS)
    log = harness.logs / f"quantized-{name}-{ranks}"
    return answer(product, case.model, ranks, log, harness.timeout)


def _one_digest(answers: list[Future[Answer]]) -> str:
    digests = [each.result().report["logits_sha256"][:12] for each in answers]
    if len(set(digests)) > 1:
        raise CheckError(f"the digests are {digests}")
    return str(digests[0])


def _judge(errors: list[float], largest: float) -> str:
    """Rounding now and then picks another expert, so most steps must be close, and none far."""
    detail = f"error {median(errors):.4f} (prefill {errors[0]:.4f}, worst step {max(errors):.4f})"
    is_near = median(errors) <= largest and all(error <= largest + 0.4 for error in errors)
    if not is_near or len(errors) != _STEPS:
        raise CheckError(detail)
    return detail


def _compare(harness: Harness, cases: dict[str, Case], alone: dict[str, Future[Answer]]) -> None:
    limits = {name: it.largest_error for name, it in cases.items() if it.largest_error}
    finished = {name: alone[name].result() for name in limits if not alone[name].exception()}
    command = list(processes.module("reference.quantized.errors"))
    for name, run in finished.items():
        command += ["--run", cases[name].plain, run.report_file, run.logits_file]
    output = processes.run(command, harness.logs / "quantized-transformers", harness.timeout)
    for name, errors in zip(finished, json.loads(output), strict=True):
        harness.check(f"quantized: {name}, logits", _judge, errors, limits[name])


def run(harness: Harness) -> None:
    chosen = {name: case for name, case in cases(harness).items() if harness.wants(name)}
    # The lone ranks go first, and leave their kernels compiled for the others.
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) * 2 // 3)) as pool:
        launches = {
            ranks: {
                name: pool.submit(_launch, harness, name, case, ranks)
                for name, case in chosen.items()
            }
            for ranks in _RANKS
        }
        _compare(harness, chosen, launches[1])
        for name in chosen:
            answers = [launches[ranks][name] for ranks in _RANKS]
            harness.check(f"quantized: {name}, 1, 2 and 3 ranks", _one_digest, answers)
