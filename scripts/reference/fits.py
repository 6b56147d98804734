"""Prints the manual's table of the longest contexts that `plan` fits on one to four GPUs."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

from reference.product import RELEASE_BINARIES
from reference.shapes import Json

# What is free on a GPU that is sold with so many GB, and that drives no display.
_FREE_MIB = {24: 24064, 32: 32000}
_MACHINES = list(product(_FREE_MIB, range(1, 5)))
_AMPLE_MIB = 1 << 20
# A plan with less is of no use.
_LEAST_CONTEXT = 2048
_FP8_CACHE = ["--kv-cache", "fp8"]
_INT4 = ["--quantize", "int4"]


def _plan(launcher: Path, options: list[str], gpus: int, mib: int) -> Json | str:
    """The plan, or why the model does not fit."""
    with tempfile.NamedTemporaryFile("w") as file:
        file.write("uuid, name, memory.total\n")
        file.writelines(f"GPU-{index:04}, A GPU, {mib} MiB\n" for index in range(gpus))
        file.flush()
        command = [str(launcher), "plan", *options, "--numerics", "invariant", "--json"]
        command += ["--gpus-from", file.name, "--platform", "linux"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 0:
        plan: Json = json.loads(done.stdout)
        return plan
    if "does not fit" not in done.stderr:
        sys.exit(done.stderr.strip())
    return done.stderr


def _cell(launcher: Path, options: list[str], own: int, gpus: int, mib: int) -> str:
    refusal = _plan(launcher, [*options, "--context", str(own)], gpus, mib)
    if not isinstance(refusal, str):
        return f"**{own // 1024}K**"
    suggested = re.search(r"--context (\d+)", refusal)
    longest = int(suggested[1]) if suggested else 0
    return f"{longest // 1024}K" if longest >= _LEAST_CONTEXT else "-"


def _print_rows(launcher: Path, model: str) -> None:
    ample = _plan(launcher, ["--model", model], 1, _AMPLE_MIB)
    if isinstance(ample, str):
        sys.exit(ample.strip())
    of_16_bits = [[], ["--quantize", "int8"], _INT4, _INT4 + _FP8_CACHE]
    name = Path(model).name.rpartition("--")[2]
    for precision in [[], _FP8_CACHE] if "quantized" in ample else of_16_bits:
        options, own = ["--model", model, *precision], ample["context"]
        cells = [_cell(launcher, options, own, gpus, _FREE_MIB[gb]) for gb, gpus in _MACHINES]
        label = f"`{' '.join(precision)}`" if precision else "None"
        print("|", " | ".join([name, label, *cells]), "|")
        name = ""
        if all(cell.startswith("**") for cell in cells):
            break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="hub ids, or folders with a config.json")
    parser.add_argument("--bin", type=Path, default=RELEASE_BINARIES, help="the binaries' folder")
    args = parser.parse_args()
    headings = [
        "Model",
        "Options",
        *(f"{gpus} \N{MULTIPLICATION SIGN} {gb} GB" for gb, gpus in _MACHINES),
    ]
    print("|", " | ".join(headings), "|")
    print("|" + "---|" * len(headings))
    for model in args.models:
        _print_rows(args.bin / "crynux-launch", model)


if __name__ == "__main__":
    main()
