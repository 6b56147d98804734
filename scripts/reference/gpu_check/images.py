"""Image generation in fp16 with random weights, beside diffusers on the same card."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np

from reference import processes
from reference.files import write_json
from reference.gate import Gated
from reference.gpu_check.harness import CheckError, Harness
from reference.gpu_check.pipelines import levels
from reference.gpu_check.speed import against_target

# The side and the steps. The first is the node's start-up task.
_WORK = {"sd15": (512, 40), "sdxl": (1024, 30)}
_REHEARSAL = (64, 3)
# How many times faster than a peer a task must be.
_TARGETS = {"sd15": {"stock": 3.0, "plain": 1.0}, "sdxl": {"stock": 1.5, "plain": 1.0}}
_MOST_ERROR_RATIO = 1.5
_TIMED_RUNS = 3
_WORKSPACE = {"CUBLAS_WORKSPACE_CONFIG": ":16:8"}
_TIMED_PEERS = {"stock": {**_WORKSPACE, "CUDA_LAUNCH_BLOCKING": "1"}, "plain": {}}


def _accuracy(wide: np.ndarray, stock: np.ndarray, ours: np.ndarray) -> str:
    theirs, own = (np.linalg.norm(each - wide) / np.linalg.norm(wide) for each in (stock, ours))
    detail = f"{own:.2e} from float32, and diffusers' fp16 {theirs:.2e}"
    if not own <= _MOST_ERROR_RATIO * theirs:
        raise CheckError(detail)
    return detail


class _Contest:
    def __init__(self, harness: Harness, name: str) -> None:
        self.harness, self.name = harness, name
        self.folder = harness.scratch / f"images-{name}"
        self.task = self.folder / "task.json"
        self.seconds: dict[str, float] = {}
        self.peers: dict[str, Gated] = {}

    def prepare(self) -> str:
        """All that is not timed: every side's latents, and the peers' warming up."""
        self._write_task()
        timeout = self.harness.timeout
        write = self._diffusers("write", self.name, self.folder / "model")
        processes.run(write, self._log("write"), timeout)
        for peer, settings in _TIMED_PEERS.items():
            gate = self.folder / f"{peer}-is-warm"
            self.peers[peer] = Gated(self._generate(peer), gate, self._log(peer), settings)
        wide = processes.Process(self._generate("float32"), self._log("float32"), _WORKSPACE)
        try:
            self._launch("latents", 1, "--latents", self.folder / "ours")
        finally:
            for warming in self.peers.values():
                warming.wait_until_warm(timeout)
            processes.wait([wide], timeout)
        sides = ("float32", "stock", "ours")
        return _accuracy(*(np.fromfile(self.folder / side, np.float32) for side in sides))

    def pixels(self) -> str:
        """The latents say nothing of the VAE."""
        files = ("float32.png", "stock.png", "latents/0.png")
        return _accuracy(*(levels(self.folder / file) for file in files))

    def time_ours(self) -> str:
        # Tasks take turns, so the time between two files is one whole task on a warm engine.
        results = self._launch("timed", 1 + _TIMED_RUNS)
        ends = sorted(image.stat().st_mtime for image in results.glob("*/0.png"))
        self.seconds["ours"] = statistics.median(end - start for start, end in pairwise(ends))
        return f"{self.seconds['ours']:.2f} s"

    def time_peer(self, peer: str) -> str:
        self.seconds[peer] = float(self.peers[peer].finish(self.harness.timeout))
        return f"{self.seconds[peer]:.2f} s"

    def _write_task(self) -> None:
        side, steps = _REHEARSAL if self.harness.device == "cpu" else _WORK[self.name]
        config = {"image_width": side, "image_height": side, "steps": steps, "num_images": 1}
        task = {
            "base_model": {"name": str(self.folder / "model"), "variant": "fp16"},
            "prompt": "a red cat on the old boat",
            "negative_prompt": "blurry",
            "task_config": {**config, "seed": 99975892, "cfg": 7, "safety_checker": False},
        }
        write_json(self.task, task)

    def _log(self, what: str) -> Path:
        return self.harness.logs / f"images-{self.name}-{what}"

    def _diffusers(self, *arguments: str | Path) -> processes.Command:
        return processes.module(
            "reference.diffusion.peer", "--device", self.harness.device, *arguments
        )

    def _generate(self, peer: str) -> processes.Command:
        return self._diffusers("generate", peer, self.task, self.folder / peer)

    def _launch(self, what: str, repeats: int, *options: str | Path) -> Path:
        results = self.folder / what
        arguments: list[str | int | Path] = ["run", "--ranks", 1, "--output-dir", results, *options]
        arguments += ["--task", str(self.task)] * repeats
        if self.harness.device == "cpu":
            arguments += ["--threads", 1]
        process = self.harness.product.start(arguments, self._log(what))
        processes.wait([process], self.harness.timeout)
        return results

    def speed(self, peer: str) -> str:
        ours, target = self.seconds["ours"], _TARGETS[self.name][peer]
        ratio = self.seconds[peer] / ours
        detail = f"{ratio:.2f}x at {ours:.2f} s, for a target of {target}x"
        return against_target(self.harness, ratio >= target, detail)


def _time(harness: Harness, contest: _Contest) -> None:
    name, seconds = f"images: {contest.name}", contest.seconds
    harness.figures.setdefault("images", {})[contest.name] = {"seconds": seconds}
    harness.check(f"{name}, ours", contest.time_ours)
    for peer in contest.peers:
        harness.check(f"{name}, {peer} diffusers", contest.time_peer, peer)
        if {"ours", peer} <= seconds.keys():
            harness.check(f"{name}, ours over {peer}", contest.speed, peer)


def run(harness: Harness) -> None:
    contests = [_Contest(harness, name) for name in _TARGETS if harness.wants(name)]
    with ThreadPoolExecutor() as pool:
        for contest in contests:
            pool.submit(harness.check, f"images: {contest.name}, latents", contest.prepare)
    for contest in contests:
        harness.check(f"images: {contest.name}, pixels", contest.pixels)
        _time(harness, contest)
