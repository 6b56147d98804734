"""Writes tiny random pipelines, tasks for them, and what diffusers generates for each.

FOLDER gets models/, tasks/NAME.json and generated/NAME/, which holds 0.png and so on, and
tensors.safetensors with the prompts' embeddings and the final latents. expected.json comes last.
"""

import argparse
import warnings
from pathlib import Path

import torch
from safetensors.torch import save_file

from reference.diffusion import cases, prompts, schedulers, stock
from reference.diffusion.shapes import Config
from reference.files import write_json


def _generate(task: Config, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    pipeline = stock.load(task)
    embeddings = stock.embeddings(pipeline, task["prompt"], task.get("negative_prompt", ""))
    tensors = {name: tensor.clone() for name, tensor in embeddings.items()}
    for index, result in enumerate(stock.generate(pipeline, task)):
        result.image.save(folder / f"{index}.png")
        tensors[f"latents.{index}"] = result.latents.contiguous()
    save_file(tensors, folder / "tensors.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--random-cases", type=int, default=300, help="of prompts and schedulers")
    args = parser.parse_args()
    folder = args.folder.resolve()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    cases.write_models(folder / "models")
    tasks = cases.tasks(folder / "models")
    for name, task in tasks.items():
        write_json(folder / "tasks" / f"{name}.json", task)
        _generate(task, folder / "generated" / name)
    expected = {
        "tasks": list(tasks),
        "prompts": prompts.cases(folder / "models", args.random_cases // 5),
        "schedulers": schedulers.cases(folder / "models", args.random_cases),
    }
    write_json(folder / "expected.json", expected)


if __name__ == "__main__":
    main()
