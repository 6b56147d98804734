"""Checks prebuilt binaries on one GPU: bits, accuracy, recovery, host memory and speed."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from reference.gpu_check import (
    accuracy,
    budget,
    caching,
    constrained,
    doctor,
    exchanges,
    families,
    faults,
    host_experts,
    http,
    images,
    invariant,
    large,
    memory,
    modern,
    nf4,
    parity,
    peers,
    pipelines,
    quantized,
    recent,
    recent_speed,
    replays,
    sampling,
    sampling_speed,
    sanitizer,
    scaling,
    serving,
    shards,
    speculation,
    speed,
    transformers_5_19,
)
from reference.gpu_check.harness import Harness
from reference.product import RELEASE_BINARIES, Product

_UNTIMED: dict[str, Callable[[Harness], None]] = {
    "doctor": doctor.run,
    "parity": parity.run,
    "families": families.run,
    "modern": modern.run,
    "sampling": sampling.run,
    "transformers-5.19": transformers_5_19.run,
    "pipelines": pipelines.run,
    "memory": memory.run,
    "faults": faults.run,
    "scaling": scaling.run,
    "invariant": invariant.run,
    "accuracy": accuracy.run,
    "sanitizer": sanitizer.run,
}
# These need the whole card from their start.
_ALONE: dict[str, Callable[[Harness], None]] = {
    "exchanges": exchanges.run,
    "recent": recent.run,
    "quantized": quantized.run,
    "caching": caching.run,
    "serving": serving.run,
    "constrained": constrained.run,
    "speculation": speculation.run,
    "shards": shards.run,
    "large": large.run,
    "recent-speed": recent_speed.run,
    "images": images.run,
    "replays": replays.run,
    "budget": budget.run,
    "nf4": nf4.run,
    "host-experts": host_experts.run,
}
# The four between prepare beside other work, and are timed with the machine to themselves.
_SECTIONS = [*_UNTIMED, "speed", "sampling-speed", "http", "peers", *_ALONE]
# Each process takes a context's memory, and all at once would not fit a card of 80 GB. These wait
# for the sections of earlier turns. The others have turn 0.
_TURNS = {
    **dict.fromkeys(["invariant", "accuracy"], 1),
    "modern": 2,
    **dict.fromkeys(["pipelines", "scaling", "doctor"], 3),
    **dict.fromkeys(["sampling", "transformers-5.19"], 4),
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(_SECTIONS)} (default: all)")
    parser.add_argument("--bin", type=Path, default=RELEASE_BINARIES, help="the binaries' folder")
    parser.add_argument(
        "--out", type=Path, default=RELEASE_BINARIES.parent / "gpu-check", help="for logs and JSON"
    )
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses with a tiny shape"
    )
    parser.add_argument("--timeout", type=float, default=150, help="seconds for each subprocess")
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="MODEL",
        help="a name as in a verdict or a pattern, for the sections that have several models or "
        "parts; docs/contributing.md lists them",
    )
    args = parser.parse_args()
    if unknown := [name for name in args.sections if name not in _SECTIONS]:
        parser.error(f"no section is called {unknown[0]}; there are {', '.join(_SECTIONS)}")
    if not os.access(args.bin / "crynux-launch", os.X_OK):
        parser.error(f"{args.bin} holds no executable crynux-launch; name its folder with --bin")
    return args


def _attempt(name: str, harness: Harness, part: Callable[[], object]) -> None:
    try:
        part()
    except Exception as error:
        harness.fail(name, error)


def _run_side_by_side(names: list[str], harness: Harness) -> None:
    with ThreadPoolExecutor(len(_UNTIMED)) as pool:
        for name in names:
            pool.submit(_attempt, name, harness, partial(_UNTIMED[name], harness))
    harness.wait_for_jobs()


def _run(chosen: list[str], harness: Harness) -> None:
    turns = {name: _TURNS.get(name, 0) for name in chosen if name in _UNTIMED}
    prepared = {}
    with ThreadPoolExecutor() as pool:
        if "speed" in chosen:
            prepared["speed"] = pool.submit(speed.prepare, harness)
        if "sampling-speed" in chosen:
            prepared["sampling-speed"] = pool.submit(sampling_speed.prepare, harness)
        if "http" in chosen:
            prepared["http"] = pool.submit(http.prepare, harness)
        for turn in sorted(set(turns.values())):
            _run_side_by_side([name for name in turns if turns[name] == turn], harness)
        # torch.compile times kernels to choose among them, so it needs a quiet card too.
        if "peers" in chosen:
            prepared["peers"] = pool.submit(peers.prepare, harness)
    for name, timed in prepared.items():
        if error := timed.exception():
            harness.fail(name, error)
        else:
            _attempt(name, harness, timed.result())
    for name in chosen:
        if name in _ALONE:
            _attempt(name, harness, partial(_ALONE[name], harness))


def main() -> None:
    args = _arguments()
    chosen = [name for name in _SECTIONS if name in args.sections or not args.sections]
    os.environ["HF_HUB_OFFLINE"] = "1"
    # The checkpoints take 30 GB, and /tmp may be memory itself.
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as scratch:
        product = Product(args.bin.resolve(), args.device)
        harness = Harness(product, args.out.resolve(), Path(scratch), args.timeout, args.only)
        _run(chosen, harness)

    if not harness.verdicts:
        sys.exit("error: --only matches no model of these sections")
    print()
    width = max(len(verdict.name) for verdict in harness.verdicts)
    for verdict in sorted(harness.verdicts, key=lambda verdict: verdict.name):
        summary = verdict.detail.partition("\n")[0]
        print(f"{'PASS' if verdict.passed else 'FAIL'}  {verdict.name:{width}}  {summary}")
    sys.exit(not all(verdict.passed for verdict in harness.verdicts))


if __name__ == "__main__":
    main()
