"""compute-sanitizer finds no bad access and no race in a run under `invariant`.

Graphs need libtorch's caching allocator, so memcheck sees an access that leaves one of the
allocator's blocks, but not one that strays into a neighbouring tensor.
"""

import os
import re
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from reference import processes
from reference.gpu_check import quantized
from reference.gpu_check.harness import CheckError, Harness
from reference.processes import ProcessError
from reference.product import Product
from reference.quantized.runs import answer
from reference.tasks import FILTERS, task, text_of, write_tasks

# Between them they run every dtype, and every block of a dense text model.
_DENSE = {
    "memcheck": [
        ("qwen3", "bfloat16"),
        ("gpt2", "float16"),
        ("qwen2-sliding", "float32"),
        ("llama-token-rules", "bfloat16"),
    ],
    "racecheck": [("qwen3", "bfloat16"), ("gpt2", "float32")],
}
# All have experts, and most have linear attention. memcheck takes every case.
_RACECHECKED = ("plain", "modelopt", "compressed-integers", "gptq")
# A prompt's bytes, and the steps after it. racecheck is by far the slower.
_LENGTHS = {"memcheck": (70, 4), "racecheck": (1, 2)}
_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+).*")


def _find_sanitizer() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    folders = [os.environ.get("PATH", ""), toolkit / "bin", toolkit / "compute-sanitizer"]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(map(str, folders)))
    if program is None:
        raise CheckError("compute-sanitizer is neither on PATH nor under CUDA_HOME")
    return program


def _dense(harness: Harness, tool: str, name: str, dtype: str, product: Product, log: Path) -> None:
    model, (length, steps) = harness.models.tiny(name), _LENGTHS[tool]
    sampled = {"max_new_tokens": steps, "num_return_sequences": 2, **FILTERS}
    tasks = {
        "greedy": task(model, dtype, text_of(length), max_new_tokens=steps),
        "sampled": task(model, dtype, text_of(3), 7, **sampled),
    }
    files = write_tasks(harness.scratch / log.name, tasks)
    product.run_tasks(files, 1, "device_map", log, harness.timeout)


def _prompt(harness: Harness, tool: str, case: quantized.Case, product: Product, log: Path) -> None:
    length, steps = _LENGTHS[tool]
    options = [*case.options, "--prompt", text_of(length), "--max-new-tokens", str(steps)]
    answer(product.with_options(*options), case.model, 1, log, harness.timeout)


def _shard(harness: Harness, tool: str, transport: str, product: Product, log: Path) -> None:
    """One process runs every kernel of an exchange, since it stands in for its own peers."""
    length, steps = _LENGTHS[tool]
    arguments: list[str | int | Path] = ["bench", "decode", "--model", harness.models.tiny("qwen3")]
    arguments += ["--shard-of", 2, "--exchange", transport, "--dtype", "bfloat16", "--runs", 1]
    arguments += ["--prompt-tokens", length, "--new-tokens", steps]
    processes.wait([product.start(arguments, log)], harness.timeout)


def _check(harness: Harness, tool: str, name: str, launch: Callable[[Product, Path], None]) -> str:
    log = harness.logs / f"sanitizer-{tool}-{name.replace(' ', '-')}"
    product = harness.product_for("invariant", step_timeout=600).with_options("--max-restarts", 0)
    if harness.device == "cpu":
        launch(product, log)
        return "rehearsed without compute-sanitizer"

    findings = Path(f"{log}.log")
    wrapper = ["env", "-u", "PYTORCH_NO_CUDA_MEMORY_CACHING", _find_sanitizer(), "--tool", tool]
    wrapper += ["--target-processes", "all", "--log-file", str(findings), "--print-limit", "10"]
    # libtorch probes the driver with calls that may fail. Our own failures end the run.
    wrapper += ["--report-api-errors", "no", "--error-exitcode", "9"]
    findings.unlink(missing_ok=True)
    try:
        launch(replace(product, wrapper=wrapper), log)
    except ProcessError as error:
        found = findings.read_text(errors="replace") if findings.exists() else ""
        raise CheckError(f"{error}\n{found[:3000]}") from error
    found = findings.read_text(errors="replace")
    summary = _SUMMARY.search(found)
    if summary is None or int(summary[1]) or "Error:" in found:
        raise CheckError(f"not clean\n{found[:3000]}")
    return summary[0]


def run(harness: Harness) -> None:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:

        def start(tool: str, name: str, launch: Callable[..., None], *arguments: object) -> None:
            body = partial(launch, harness, tool, *arguments)
            title = f"sanitizer: {tool}, {name}"
            if harness.wants(name):
                pool.submit(harness.check, title, _check, harness, tool, name, body)

        made = pool.submit(quantized.cases, harness)
        for tool, runs in _DENSE.items():
            for name, dtype in runs:
                start(tool, f"{name} in {dtype}", _dense, name, dtype)
        # The exchanges have no shared memory, which is all that racecheck examines.
        for transport in ("peer", "host"):
            start("memcheck", f"{transport} exchanges", _shard, transport)
        cases = made.result()
        cases["plain"] = replace(cases["plain-int8"], options=[])
        for name in _RACECHECKED:
            start("racecheck", name, _prompt, cases[name])
        for name, case in cases.items():
            start("memcheck", name, _prompt, case)
