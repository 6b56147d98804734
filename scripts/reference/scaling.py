"""Times prefill on CPU ranks of one thread, as many as there are cores for, up to four.

Fails unless tensor parallel and replicas reach 80% efficiency in the median of several rounds.
The ranks' share of computing tells a loss to exchanges from one to the machine's other users.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from reference.files import write_json
from reference.processes import ProcessError, wait
from reference.product import RELEASE_BINARIES, Product
from reference.shapes import SHAPES, SMALL, Json

_TARGET = 0.8


def _points(product: Product, model: Path, ranks: int, numerics: str) -> list[Json]:
    arguments: list[str | int | Path] = ["bench", "scaling", "--model", model, "--json"]
    arguments += ["--numerics", numerics, "--modes", "tensor-parallel,replicas"]
    arguments += ["--ranks", ranks, "--threads", 1, "--html", model / "scaling.html"]
    arguments += ["--prompt-tokens", 256, "--new-tokens", 8, "--runs", 2]
    process = product.start(arguments, model / "bench")
    wait([process], timeout=600)
    points: list[Json] = json.loads(process.stdout())["points"]
    return points[1:]


def _summarise(name: str, paces: list[Json]) -> float:
    """Prints the figures, and returns the median efficiency."""
    rounds: list[float] = [pace["efficiency"] for pace in paces]
    splits = [rank for pace in paces for rank in pace["ranks"]]
    computing = median(rank["compute_ms"] / sum(rank.values()) for rank in splits)
    spread = f"from {min(rounds):.0%} to {max(rounds):.0%}"
    print(f"{name}: median {median(rounds):.0%}, {spread}; ranks compute for {computing:.0%}")
    return median(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=RELEASE_BINARIES, help="the binaries' folder")
    parser.add_argument("--rounds", type=int, default=5, help="of which the median is taken")
    args = parser.parse_args()
    product, ranks = Product(args.bin.resolve(), "cpu"), min(len(os.sched_getaffinity(0)), 4)
    if ranks < 2:
        sys.exit("error: it needs two cores")

    paces = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        write_json(Path(name) / "config.json", SHAPES[SMALL].config)
        for numerics in ["reference", "invariant"] * max(args.rounds, 1):
            try:
                points = _points(product, Path(name), ranks, numerics)
            except (ProcessError, OSError) as error:
                sys.exit(f"error: {error}")
            for point in points:
                key = f"{numerics}, {point['ranks']} ranks, {point['mode']}"
                paces[key].append(point["prefill"])
    if min([_summarise(key, rounds) for key, rounds in paces.items()]) < _TARGET:
        sys.exit(f"error: that is below {_TARGET:.0%}; were {ranks} cores free?")


if __name__ == "__main__":
    main()
