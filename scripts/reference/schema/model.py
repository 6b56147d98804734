"""An LLM task's schema. The order of the keys decides which copy of a repeated one counts."""

import base64
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, StringConstraints, TypeAdapter, with_config
from typing_extensions import Required, TypedDict


def _decodable(text: str) -> str:
    base64.b64decode(text, validate=True)
    return text


Filled = Annotated[str, StringConstraints(min_length=1)]
Free = dict[str, Any]


@with_config(ConfigDict(extra="forbid"))
class Words(TypedDict):
    type: Literal["text"]
    text: Filled


@with_config(ConfigDict(extra="forbid"))
class Picture(TypedDict):
    type: Literal["image"]
    base64: Annotated[Filled, AfterValidator(_decodable)]


class Turn(TypedDict, total=False):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | list[Words | Picture] | None
    tool_call_id: str | None
    tool_calls: list[Free] | None


class Settings(TypedDict, total=False):
    max_new_tokens: int
    stop_strings: list[str]
    do_sample: bool
    num_beams: int
    temperature: float
    typical_p: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    num_return_sequences: int


class Task(TypedDict, total=False):
    model: Required[Filled]
    messages: Required[list[Turn]]
    tools: list[Free] | None
    generation_config: Settings | None
    template_args: Free | None
    seed: int
    dtype: Literal["float16", "bfloat16", "float32", "auto"]
    quantize_bits: Literal[4, 8] | None


TASK: Any = TypeAdapter(Task)
