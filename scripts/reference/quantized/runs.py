"""Runs a prompt, since no Crynux task may name a quantised model."""

from dataclasses import dataclass
from pathlib import Path

from reference.files import read_json
from reference.processes import wait
from reference.product import Product
from reference.shapes import Json


@dataclass(frozen=True)
class Answer:
    text: str
    report: Json
    # The files, which `reference.quantized.errors` reads.
    report_file: Path
    logits_file: Path


def answer(product: Product, model: Path, ranks: int, log: Path, timeout: float) -> Answer:
    """`product` has the prompt among its options."""
    report_file, logits_file = Path(f"{log}-report.json"), Path(f"{log}.f32")
    arguments: list[str | int | Path] = ["run", "--model", model, "--ranks", ranks, "--digest"]
    arguments += ["--report", report_file, "--logits", logits_file]
    if product.device == "cpu":
        arguments += ["--threads", 1]
    elif ranks > 1:
        arguments.append("--share-gpu")
    if ranks > 1:
        arguments += ["--mode", "tensor-parallel"]
    process = product.start(arguments, log)
    wait([process], timeout)
    report = read_json(report_file)
    how = (report["numerics"], report["world_size"], report["restarts"])
    if how != ("invariant", ranks, 0):
        raise process.error(f"had these numerics, ranks and restarts: {how}")
    return Answer(process.stdout(), report, report_file, logits_file)
