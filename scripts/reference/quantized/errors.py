"""Prints how far each step of `run --logits` is from transformers in float32, as JSON lists.

An error is relative to the size of the step's logits. transformers is fed the run's tokens.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from reference.files import read_json


@torch.no_grad()
def errors_by_step(folder: Path, report_file: Path, logits_file: Path) -> list[float]:
    report = read_json(report_file)
    (row,) = report["completion_ids"]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    fed = torch.tensor([report["prompt_ids"] + row[:-1]])
    exact = model(fed, use_cache=False).logits[0, -len(row) :]
    actual = torch.frombuffer(bytearray(logits_file.read_bytes()), dtype=torch.float32)
    return list(((actual.view(exact.shape) - exact).norm(dim=1) / exact.norm(dim=1)).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ("MODEL", "REPORT", "LOGITS")
    parser.add_argument("--run", nargs=3, type=Path, action="append", default=[], metavar=names)
    torch.set_num_threads(1)
    print(json.dumps([errors_by_step(*run) for run in parser.parse_args().run]))


if __name__ == "__main__":
    main()
