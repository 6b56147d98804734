"""Writes a random pipeline, or generates a task with diffusers and prints how long that takes."""

import argparse
import statistics
import timeit
from pathlib import Path

import torch

from reference.diffusion import pipelines, shapes, stock
from reference.files import read_json
from reference.gate import wait_at

_TIMED_RUNS = 3


def _write(args: argparse.Namespace) -> None:
    shape = (shapes.TINY if args.device == "cpu" else shapes.FULL)[args.name]
    with torch.device(args.device):
        pipelines.write_pipeline(args.folder, shape, seed=1, variant="fp16")


def _generate(args: argparse.Namespace) -> None:
    if args.settings != "plain":
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.allow_tf32 = False
    task = read_json(args.task)
    is_wide = args.settings == "float32"
    pipeline = stock.load(task, args.device, torch.float32 if is_wide else None)
    # The generator gives other numbers in float32, so the others' noise is drawn and widened.
    config = task["task_config"]
    size = (1, 4, config["image_height"] // 8, config["image_width"] // 8)
    generator = torch.Generator().manual_seed(config["seed"])
    noise = torch.randn(size, generator=generator, dtype=torch.float16).float() if is_wide else None

    (result,) = stock.generate(pipeline, task, noise)
    result.latents.numpy().tofile(args.latents)
    result.image.save(args.latents.with_suffix(".png"))
    if args.gate:
        wait_at(args.gate)
        times = timeit.repeat(lambda: stock.generate(pipeline, task), number=1, repeat=_TIMED_RUNS)
        print(statistics.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], required=True)
    commands = parser.add_subparsers(required=True)
    write = commands.add_parser("write", help="at full size, or tiny on the CPU")
    write.add_argument("name", choices=shapes.FULL)
    write.add_argument("folder", type=Path)
    write.set_defaults(run=_write)
    generate = commands.add_parser("generate")
    generate.add_argument("settings", choices=["float32", "stock", "plain"])
    generate.add_argument("task", type=Path)
    generate.add_argument("latents", type=Path, help="gets them as float32, and a PNG beside it")
    generate.add_argument("--gate", type=Path, help="time more runs, once this file is removed")
    generate.set_defaults(run=_generate)
    args = parser.parse_args()
    if args.device == "cpu":
        torch.set_num_threads(1)
    args.run(args)


if __name__ == "__main__":
    main()
