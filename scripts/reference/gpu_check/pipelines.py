"""The tiny image pipelines on the card: beside diffusers on the CPU, and on several ranks."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from reference import processes
from reference.files import read_json
from reference.gpu_check.harness import CheckError, Harness

# Each task's PNGs, by its name.
ImagesByTask = dict[str, list[Path]]

# Rounding in half precision depends on the order of operations.
_MOST_MEAN_ERROR_IN_FP16 = 2.0
_ON_SEVERAL_RANKS = ("sd15-several", "sd15-flagging-checked", "sdxl-lcm", "sdxl-fp16")
# The ranks, and whether one pipeline is split among them.
_GROUPS = {"data parallel on 3": (3, False), "split over 2": (2, True), "split over 3": (3, True)}


def _generate(harness: Harness, tasks: list[Path], ranks: int, splits: bool) -> ImagesByTask:
    name = f"pipelines-{ranks}-{'split' if splits else 'whole'}"
    results, report_file = harness.scratch / name, harness.scratch / f"{name}.json"
    arguments: list[str | int | Path] = ["run", "--ranks", ranks, "--step-timeout", 120]
    arguments += ["--output-dir", results, "--report", report_file]
    arguments += [word for task in tasks for word in ("--task", str(task))]
    if splits:
        arguments.append("--split-pipeline")
    if ranks > 1 and harness.device == "cuda":
        arguments.append("--share-gpu")
    processes.wait([harness.product.start(arguments, harness.logs / name)], harness.timeout)
    report = read_json(report_file)
    if (report["world_size"], report["restarts"]) != (ranks, 0):
        raise CheckError(f"ran on {report['world_size']} ranks, with {report['restarts']} restarts")
    return {task.stem: sorted(results.glob(f"{at}/*.png")) for at, task in enumerate(tasks)}


def levels(png: Path) -> np.ndarray:
    return np.asarray(Image.open(png), np.float32)


def _near_diffusers(images_by_task: Future[ImagesByTask], generated: Path) -> str:
    faults = []
    for name, images in images_by_task.result().items():
        for ours, theirs in zip(images, sorted(generated.glob(f"{name}/*.png")), strict=True):
            errors = np.abs(levels(ours) - levels(theirs))
            most, mean = errors.max(), errors.mean()
            if mean > _MOST_MEAN_ERROR_IN_FP16 if name.endswith("fp16") else most > 1:
                faults.append(f"{name}/{ours.name} is off by {most:.0f}, {mean:.2f} on average")
    if faults:
        raise CheckError("\n".join(faults))
    return f"{len(images_by_task.result())} tasks, those in float32 within 1 of 255"


def _same_bytes(several: Future[ImagesByTask], one: Future[ImagesByTask]) -> str:
    def read(images: list[Path]) -> list[bytes]:
        return [image.read_bytes() for image in images]

    for name, images in several.result().items():
        if not images or read(images) != read(one.result()[name]):
            raise CheckError(f"{name} differs")
    return f"{len(several.result())} tasks byte-equal"


def run(harness: Harness) -> None:
    folder = harness.scratch / "pipelines"
    make = processes.module("reference.diffusion", folder, "--random-cases", 0)
    processes.run(make, harness.logs / "pipelines-diffusers", harness.timeout)
    names = read_json(folder / "expected.json")["tasks"]
    tasks = [folder / "tasks" / f"{name}.json" for name in names]
    few = [task for task in tasks if task.stem in _ON_SEVERAL_RANKS]
    with ThreadPoolExecutor() as pool:
        one = pool.submit(_generate, harness, tasks, 1, False)
        groups = {name: pool.submit(_generate, harness, few, *how) for name, how in _GROUPS.items()}
    harness.check("pipelines: 1 rank beside diffusers", _near_diffusers, one, folder / "generated")
    for name, several in groups.items():
        harness.check(f"pipelines: {name} = 1 rank", _same_bytes, several, one)
