"""An LLM task's strict schema, which has no unknown keys and types its tools."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, TypeAdapter, with_config
from typing_extensions import Required, TypedDict

from reference.schema.model import Filled, Free, Settings, Turn

_closed = with_config(ConfigDict(extra="forbid"))


def _levels(schema: Free) -> Iterator[list[Any]]:
    """The values at each depth, beginning with the schema itself."""
    level: list[Any] = [schema]
    while level:
        yield level
        groups = (it.values() if isinstance(it, dict) else it for it in level if _nests(it))
        level = [child for group in groups for child in group]


def _nests(value: Any) -> bool:
    return isinstance(value, dict | list)


def _bounded(schema: Free) -> Free:
    levels = list(_levels(schema))
    listed = [it.get("properties") for level in levels for it in level if isinstance(it, dict)]
    assert len(levels) <= 32
    assert sum(len(it) for it in listed if isinstance(it, dict)) <= 1024
    assert len(json.dumps(schema, ensure_ascii=False, separators=(",", ":")).encode()) <= 65536
    return schema


Bounded = Annotated[Free, AfterValidator(_bounded)]


@_closed
class Signature(TypedDict, total=False):
    name: Required[Filled]
    description: str
    parameters: Bounded
    strict: bool


@_closed
class Tool(TypedDict):
    type: Literal["function"]
    function: Signature


@_closed
class Name(TypedDict):
    name: Filled


@_closed
class OneTool(TypedDict):
    type: Literal["function"]
    function: Name


@_closed
class AnyObject(TypedDict):
    type: Literal["json_object"]


@_closed
class Shape(TypedDict, total=False):
    name: Required[Filled]
    description: str
    schema: Required[Bounded]
    strict: bool


@_closed
class Shaped(TypedDict):
    type: Literal["json_schema"]
    json_schema: Shape


@_closed
class Quantization(TypedDict):
    quant_method: Filled
    quant_kwargs: Free


@_closed
class Task(TypedDict, total=False):
    """`Turn` and `Settings` have no config of their own, and so take this one's."""

    version: Required[Filled]
    model: Required[Filled]
    revision: Filled | None
    messages: Required[list[Turn]]
    tools: list[Tool] | None
    tool_choice: Literal["none", "auto", "required"] | OneTool | None
    response_format: AnyObject | Shaped | None
    generation_config: Settings | None
    template_args: Free | None
    seed: int
    dtype: Literal["float16", "bfloat16", "float32", "auto"]
    quantization_config: Quantization | None


def _consistent(task: Task) -> Task:
    names = [tool["function"]["name"] for tool in task.get("tools") or []]
    choice, quantization = task.get("tool_choice"), task.get("quantization_config")
    assert len(set(names)) == len(names)
    assert names or choice != "required"
    assert not isinstance(choice, dict) or choice["function"]["name"] in names
    assert not quantization or "dequantize" not in quantization["quant_kwargs"]
    return task


def is_constrained_or_quantized(task: Task) -> bool:
    choice = task.get("tool_choice") or "auto"
    has_strict_tool = any(tool["function"].get("strict") for tool in task.get("tools") or [])
    forces_tools = has_strict_tool if choice == "auto" else choice != "none"
    return bool(forces_tools or task.get("response_format") or task.get("quantization_config"))


TASK: Any = TypeAdapter(Annotated[Task, AfterValidator(_consistent)])
