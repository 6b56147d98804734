"""Prints what transformers makes of task files: tokens, texts, `0.json` and the logits' digest."""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from reference.files import read_json
from reference.processes import Process, ProcessError, module, wait
from reference.releases import release_of
from reference.shapes import Json


def _rank_environment(rank: int, ranks: int, device: str) -> dict[str, str]:
    environment = {
        "RANK": str(rank),
        "WORLD_SIZE": str(ranks),
        # transformers takes this as the card's index, and every rank shares the first card.
        "LOCAL_RANK": "0",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if device == "cpu":
        # Tensor parallel would take any card that it can see.
        return environment | {"CUDA_VISIBLE_DEVICES": ""}
    return environment | {
        # The stock worker's pins, which fix the order of a sum.
        "NCCL_ALGO": "Ring",
        "NCCL_PROTO": "Simple",
        "NCCL_NVLS_ENABLE": "0",
        # NCCL accepts two ranks on one card only if they seem to be on different hosts.
        "NCCL_HOSTID": f"reference-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }


def expected_outcomes(
    tasks: Sequence[Path], ranks: int, device: str, log: Path, timeout: float
) -> list[Json]:
    """One outcome per task. All are of one release. More than one rank is tensor parallel."""
    packages = release_of(read_json(tasks[0])).packages()
    with tempfile.TemporaryDirectory() as folder:
        command = module("reference.generate", "--device", device, "--folder", folder, *tasks)
        group = [
            Process(
                command, Path(f"{log}-rank{rank}"), _rank_environment(rank, ranks, device), packages
            )
            for rank in range(ranks)
        ]
        wait(group, timeout)
        return list(read_json(Path(folder) / "outcomes.json"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=1, help="more than 1 is tensor parallel")
    parser.add_argument("--timeout", type=float, default=1800, help="in seconds")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as logs:
        log = Path(logs) / "transformers"
        try:
            outcomes = expected_outcomes(args.tasks, args.ranks, args.device, log, args.timeout)
        except ProcessError as error:
            sys.exit(f"error: {error}")
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
