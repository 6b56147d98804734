"""Checks prebuilt binaries on one GPU: the same bits as transformers, speed and host memory."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from reference.gpu_check import families, faults, memory, parity, speed
from reference.gpu_check.harness import Harness
from reference.product import RELEASE_BINARIES, Product

_SECTIONS: dict[str, Callable[[Harness], None]] = {
    "parity": parity.run,
    "families": families.run,
    "memory": memory.run,
    "faults": faults.run,
    "speed": speed.run,
}
# These get the card to themselves, after the others have run side by side.
_TIMED = {"speed"}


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
    args = parser.parse_args()
    if unknown := [name for name in args.sections if name not in _SECTIONS]:
        parser.error(f"no section is called {unknown[0]}; there are {', '.join(_SECTIONS)}")
    if not os.access(args.bin / "crynux-launch", os.X_OK):
        parser.error(f"{args.bin} holds no executable crynux-launch; name its folder with --bin")
    return args


def _run_section(name: str, harness: Harness) -> None:
    try:
        _SECTIONS[name](harness)
    except Exception as error:
        harness.fail(name, error)


def main() -> None:
    args = _arguments()
    chosen = [name for name in _SECTIONS if name in args.sections or not args.sections]
    os.environ["HF_HUB_OFFLINE"] = "1"
    # The checkpoints take 13 GB, and /tmp may be memory itself.
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as scratch:
        product = Product(args.bin.resolve(), args.device)
        harness = Harness(product, args.out.resolve(), Path(scratch), args.timeout)
        with ThreadPoolExecutor(len(chosen)) as pool:
            for name in chosen:
                if name not in _TIMED:
                    pool.submit(_run_section, name, harness)
        harness.wait_for_jobs()
        for name in chosen:
            if name in _TIMED:
                _run_section(name, harness)

    print()
    width = max(len(verdict.name) for verdict in harness.verdicts)
    for verdict in sorted(harness.verdicts, key=lambda verdict: verdict.name):
        summary = verdict.detail.partition("\n")[0]
        print(f"{'PASS' if verdict.passed else 'FAIL'}  {verdict.name:{width}}  {summary}")
    sys.exit(not all(verdict.passed for verdict in harness.verdicts))


if __name__ == "__main__":
    main()
