"""compute-sanitizer finds no bad access and no race in a run under `invariant`.

Graphs need libtorch's caching allocator, so memcheck sees an access that leaves one of the
allocator's blocks, but not one that strays into a neighbouring tensor.
"""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from reference.gpu_check.harness import CheckError, Harness
from reference.processes import ProcessError
from reference.tasks import FILTERS, task, text_of, write_tasks

# Between them they run every dtype, and every block of a dense text model.
_RUNS = {
    "memcheck": [
        ("qwen3", "bfloat16"),
        ("gpt2", "float16"),
        ("qwen2-sliding", "float32"),
        ("llama-token-rules", "bfloat16"),
    ],
    "racecheck": [("qwen3", "bfloat16"), ("gpt2", "float32")],
}
_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+).*")


def _find_sanitizer() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    folders = [os.environ.get("PATH", ""), toolkit / "bin", toolkit / "compute-sanitizer"]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(map(str, folders)))
    if program is None:
        raise CheckError("compute-sanitizer is neither on PATH nor under CUDA_HOME")
    return program


def _check(harness: Harness, tool: str, name: str, dtype: str) -> str:
    model, log = harness.models.tiny(name), harness.logs / f"sanitizer-{tool}-{name}"
    # racecheck is by far the slower.
    length, steps = (70, 4) if tool == "memcheck" else (1, 2)
    sampled = {"max_new_tokens": steps, "num_return_sequences": 2, **FILTERS}
    tasks = {
        "greedy": task(model, dtype, text_of(length), max_new_tokens=steps),
        "sampled": task(model, dtype, text_of(3), 7, **sampled),
    }
    files = write_tasks(harness.scratch / log.name, tasks)
    product = harness.product_for("invariant", step_timeout=600)
    if harness.device == "cpu":
        product.run_tasks(files, 1, "device_map", log, harness.timeout)
        return "rehearsed without compute-sanitizer"

    findings = Path(f"{log}.log")
    wrapper = ["env", "-u", "PYTORCH_NO_CUDA_MEMORY_CACHING", _find_sanitizer(), "--tool", tool]
    wrapper += ["--target-processes", "all", "--log-file", str(findings), "--print-limit", "10"]
    # libtorch probes the driver with calls that may fail. Our own failures end the run.
    wrapper += ["--report-api-errors", "no", "--error-exitcode", "9"]
    findings.unlink(missing_ok=True)
    try:
        product = replace(product, wrapper=wrapper)
        report = product.run_tasks(files, 1, "device_map", log, harness.timeout).report
    except ProcessError as error:
        found = findings.read_text(errors="replace") if findings.exists() else ""
        raise CheckError(f"{error}\n{found[:3000]}") from error
    found = findings.read_text(errors="replace")
    summary = _SUMMARY.search(found)
    if summary is None or int(summary[1]) or "Error:" in found or report["restarts"]:
        raise CheckError(f"not clean, after {report['restarts']} restarts\n{found[:3000]}")
    return summary[0]


def run(harness: Harness) -> None:
    with ThreadPoolExecutor() as pool:
        for tool, runs in _RUNS.items():
            for name, dtype in runs:
                title = f"sanitizer: {tool}, {name} in {dtype}"
                pool.submit(harness.check, title, _check, harness, tool, name, dtype)
