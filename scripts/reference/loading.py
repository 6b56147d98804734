"""Loads a generated 4.4 GB checkpoint on CPU ranks, and prints each one's peak private memory.

Fails if a rank needed more than its shard plus 1 GB.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from reference.files import write_json
from reference.processes import ProcessError, module, run
from reference.product import RELEASE_BINARIES, Product
from reference.rank_memory import RankMemory
from reference.shapes import QWEN3_8B, SHAPES, Json
from reference.tasks import task

GB = 10**9


def measure_loading(
    product: Product, model: Path, ranks: int, log: Path, timeout: float
) -> list[Json]:
    """Runs a short task and returns the report's ranks, each with its sampled peaks."""
    # A mapped page that is not on disk yet would count as the rank's own dirty memory.
    for path in model.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
    task_file = Path(f"{log}-task.json")
    write_json(task_file, task(model, "bfloat16", "Hi", max_new_tokens=2))
    memory = RankMemory()
    mode = "tensor_parallel" if ranks > 1 else "device_map"
    report = product.run_tasks([task_file], ranks, mode, log, timeout, memory).report
    return [
        {**rank, **memory.peaks[rank["pid"]], "private_bytes": memory.private_bytes(rank["pid"])}
        for rank in report["ranks"]
    ]


def checkpoint_bytes(model: Path) -> int:
    return sum(path.stat().st_size for path in model.glob("*.safetensors"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=RELEASE_BINARIES, help="the binaries' folder")
    parser.add_argument("--shape", choices=SHAPES, default=QWEN3_8B)
    parser.add_argument("--layers", type=int, default=5)
    parser.add_argument("--ranks", type=int, default=4)
    args = parser.parse_args()

    # Not /tmp, which may be memory itself.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        folder = Path(name)
        model, product = folder / args.shape, Product(args.bin.resolve(), "cpu")
        make = module("reference.checkpoint", folder, args.shape, "--layers", args.layers)
        try:
            run(make, folder / "checkpoint", timeout=600)
            print(f"checkpoint: {checkpoint_bytes(model) / GB:.2f} GB", flush=True)
            ranks = measure_loading(product, model, args.ranks, folder / "launch", timeout=900)
        except (ProcessError, OSError) as error:
            sys.exit(f"error: {error}")

    print("rank  shard GB  peak private GB  limit GB")
    for rank in ranks:
        shard, peak = rank["weight_bytes"] / GB, rank["private_bytes"] / GB
        print(f"{rank['rank']:4}  {shard:8.2f}  {peak:15.2f}  {shard + 1:8.2f}")
    if not all(rank["private_bytes"] for rank in ranks):
        sys.exit("error: /proc did not show a rank's private memory")
    if any(rank["private_bytes"] >= rank["weight_bytes"] + GB for rank in ranks):
        sys.exit("error: a rank needed more than its shard plus 1 GB")


if __name__ == "__main__":
    main()
