"""Starts `reference.bitsandbytes.generate` with the packages that it needs."""

import json
from collections.abc import Sequence
from pathlib import Path

from reference.bitsandbytes.library import library_folder
from reference.processes import Process, module, wait
from reference.releases import V3_8
from reference.shapes import Json


def expected_outcomes(tasks: Sequence[Path], device: str, log: Path, timeout: float) -> list[Json]:
    environment = {
        # As in the stock worker. It changes only the speed.
        "CUDA_LAUNCH_BLOCKING": "1",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        # bitsandbytes would ask the hub for a CPU kernel.
        "HF_HUB_OFFLINE": "1",
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
    }
    command = module("reference.bitsandbytes.generate", "--device", device, *tasks)
    process = Process(command, log, environment, [*V3_8.packages(), library_folder()])
    wait([process], timeout)
    return list(json.loads(process.stdout().splitlines()[-1]))
