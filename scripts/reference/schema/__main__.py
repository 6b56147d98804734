"""Prints a line for each near-valid task: its text, and what pydantic makes of it.

That is null if it is invalid, and "unsupported" if it is constrained or quantized.
"""

import argparse
import json
import math
import struct
import sys
from importlib.metadata import version
from typing import Any

from reference.schema.near_strict import NearStrict
from reference.schema.near_valid import NearValid

_NULL_BY_DEFAULT = ("revision", "tools", "tool_choice", "quantize_bits")
_DEFAULTS = dict.fromkeys(_NULL_BY_DEFAULT) | {"seed": 0, "dtype": "auto"}
_ONLY_CHECKED = ("version", "response_format", "quantization_config")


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


def values(task: dict[str, Any]) -> dict[str, Any]:
    objects = {key: task.get(key) or {} for key in ("generation_config", "template_args")}
    merged = _DEFAULTS | task | objects
    return {key: exact(value) for key, value in merged.items() if key not in _ONLY_CHECKED}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strict", action="store_true")
    args = parser.parse_args()
    if version("pydantic") not in (("2.7.4", "2.12.5") if args.strict else ("2.7.4",)):
        sys.exit("pydantic 2.7.4 needs Python 3.12 or older")
    from pydantic import ValidationError

    from reference.schema import model, strict_model

    schema = strict_model.TASK if args.strict else model.TASK
    tasks = NearStrict(args.seed) if args.strict else NearValid(args.seed)
    for _ in range(args.count):
        text = tasks.task()
        try:
            task = schema.validate_json(text)
        except ValidationError:
            print(json.dumps([text, None]))
            continue
        is_unsupported = args.strict and strict_model.is_constrained_or_quantized(task)
        print(json.dumps([text, "unsupported" if is_unsupported else values(task)]))


if __name__ == "__main__":
    main()
