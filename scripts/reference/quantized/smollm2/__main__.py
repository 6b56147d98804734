"""Checks SmolLM2-135M in every format on the CPU: its values, its logits and its digests.

The formats' packages are installed in FOLDER. Build with `cargo build --release --workspace` first.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from reference import processes
from reference.product import RELEASE_BINARIES, Product
from reference.quantized.errors import errors_by_step
from reference.quantized.runs import answer
from reference.quantized.smollm2.formats import FORMATS, NEEDS_OLDER_RELEASE

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = ("--prompt", "What is the capital of France?", "--max-new-tokens", 8)
_REQUIREMENTS = Path(__file__).resolve().parents[3] / "requirements" / "quantizers.txt"
# The last release that writes `weight_g_idx`.
_OLDER_RELEASE = "compressed-tensors==0.14.0.1"
# Of the logits in float32. The kernels of the other formats round their inputs to 16 bits.
_FP8_ERROR, _OTHER_ERROR = 1e-4, 3e-3
_TIMEOUT = 1200


def _install(target: Path, *requirements: str | Path) -> str:
    """The tests' Python has no pip of its own."""
    if not target.exists():
        pip = [f"{sys.base_prefix}/bin/python3", "-m", "pip", "install", "--no-deps"]
        processes.run([*pip, "--target", target, *requirements], target, _TIMEOUT)
    return str(target)


def _write(source: str, model: Path, log: Path) -> None:
    folder = model.parent
    packages = [_install(folder / "packages", "-r", _REQUIREMENTS)]
    if model.name == NEEDS_OLDER_RELEASE:
        packages.insert(0, _install(folder / "older-packages", _OLDER_RELEASE))
    for stale in (model, f"{model}-dequantized"):
        shutil.rmtree(stale, ignore_errors=True)
    command = processes.module("reference.quantized.smollm2.write", source, model)
    writer = processes.Process(command, log, {"HF_HUB_OFFLINE": "1"}, packages)
    processes.wait([writer], _TIMEOUT)


def _check(binaries: Path, model: Path, log: Path) -> str:
    plain = Path(f"{model}-dequantized")
    values = processes.run([binaries / "same-weights", model, plain], log, _TIMEOUT).strip()
    product = Product(binaries, "cpu").with_options(*_PROMPT, "--dtype", "float32")
    answers = [answer(product, model, n, Path(f"{log}-{n}"), _TIMEOUT) for n in (1, 2, 3)]
    digests = {each.report["logits_sha256"][:12] for each in answers}
    error = max(errors_by_step(plain, answers[0].report_file, answers[0].logits_file))
    found = f"{values}; digests {sorted(digests)}; error {error:.1e}; {answers[0].text.strip()!r}"
    if len(digests) > 1 or not error <= (_FP8_ERROR if "fp8" in model.name else _OTHER_ERROR):
        raise processes.ProcessError(found)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoints, 700 MB a format")
    parser.add_argument("formats", nargs="*", default=list(FORMATS), help=", ".join(FORMATS))
    parser.add_argument("--bin", type=Path, default=RELEASE_BINARIES, help="the binaries' folder")
    args = parser.parse_args()
    source = snapshot_download(_MODEL, allow_patterns=["*.json", "model.safetensors"])
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    folder, has_failed = args.folder.resolve(), False
    for name in args.formats:
        model, log = folder / name, folder / "logs" / name
        try:
            # The writer copies this last.
            if not Path(f"{model}-dequantized", "tokenizer.json").exists():
                _write(source, model, Path(f"{log}-write"))
            print(f"PASS {name}: {_check(args.bin.resolve(), model, log)}", flush=True)
        except processes.ProcessError as error:
            has_failed = True
            print(f"FAIL {name}: {error}", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
