"""Times a `reference` device map on two CPU ranks of one thread, with one task and with four.

Fails unless the four are 1.5 times as fast: while one stage works on a task, so can the other.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from reference.files import write_json
from reference.processes import ProcessError, wait
from reference.product import RELEASE_BINARIES, Product
from reference.shapes import SHAPES, SMALL

_TASKS, _TARGET = 4, 1.5


def _rate(product: Product, model: Path, tasks: int) -> float:
    arguments: list[str | int | Path] = ["bench", "decode", "--model", model, "--json"]
    arguments += ["--numerics", "reference", "--mode", "device-map", "--ranks", 2, "--threads", 1]
    arguments += ["--tasks", tasks, "--prompt-tokens", 16, "--new-tokens", 32, "--runs", 1]
    process = product.start(arguments, model / "bench")
    wait([process], timeout=600)
    report = json.loads(process.stdout())
    if (report["mode"], report["world_size"]) != ("device_map", 2):
        raise process.error(f"ran as {report['mode']} on {report['world_size']} ranks")
    return float(report["decode_tokens_per_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=RELEASE_BINARIES, help="the binaries' folder")
    parser.add_argument("--rounds", type=int, default=5, help="of which the median is taken")
    args = parser.parse_args()
    product = Product(args.bin.resolve(), "cpu")

    ratios = []
    with tempfile.TemporaryDirectory() as name:
        # Without weights, `bench decode` draws its own.
        write_json(Path(name) / "config.json", SHAPES[SMALL].config)
        for _ in range(max(args.rounds, 1)):
            try:
                alone, together = (_rate(product, Path(name), tasks) for tasks in (1, _TASKS))
            except (ProcessError, OSError) as error:
                sys.exit(f"error: {error}")
            ratios.append(together / alone)
            print(f"1 task {alone:.1f} tokens/s, {_TASKS} tasks {together:.1f}: {ratios[-1]:.2f}x")
    print(f"median {median(ratios):.2f}x")
    if median(ratios) < _TARGET:
        sys.exit(f"error: that is below {_TARGET}x; were two cores free?")


if __name__ == "__main__":
    main()
