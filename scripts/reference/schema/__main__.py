"""Prints a line for each near-valid task: its text, and what pydantic makes of it or null."""

import argparse
import json
import math
import struct
import sys
from importlib.metadata import version
from typing import Any

from reference.schema.near_valid import NearValid

_DEFAULTS = {"tools": None, "seed": 0, "dtype": "auto", "quantize_bits": None}


def exact(value: Any) -> Any:
    """Spells out what JSON would blur: the order of keys, and a number's type and bits."""
    if isinstance(value, dict):
        return {"entries": [[key, exact(item)] for key, item in value.items()]}
    if isinstance(value, list):
        return [exact(item) for item in value]
    if isinstance(value, float):
        return {"float": "nan" if math.isnan(value) else struct.pack(">d", value).hex()}
    if isinstance(value, int) and not isinstance(value, bool):
        return {"integer": str(max(-(2**127), min(value, 2**127 - 1)))}
    return value


def line(text: str, task: dict[str, Any] | None) -> str:
    if task is not None:
        objects = {key: task.get(key) or {} for key in ("generation_config", "template_args")}
        task = {key: exact(value) for key, value in (_DEFAULTS | task | objects).items()}
    return json.dumps([text, task])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if version("pydantic") != "2.7.4":
        sys.exit("pydantic 2.7.4 needs Python 3.12 or older")
    from pydantic import ValidationError

    from reference.schema.model import TASK

    tasks = NearValid(args.seed)
    for _ in range(args.count):
        text = tasks.task()
        try:
            print(line(text, TASK.validate_json(text)))
        except ValidationError:
            print(line(text, None))


if __name__ == "__main__":
    main()
