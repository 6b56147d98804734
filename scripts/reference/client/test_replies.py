"""Thinking and tool calls, from the model with scripted replies."""

import json
from typing import Any

from openai.types.chat.chat_completion import Choice

from reference.client.case import HELLO, RECITER, Case, reasoning_of
from reference.client.scripted_model import (
    ARGUMENTS,
    FORECAST,
    GREETING,
    REASONING,
    REMARK,
    RESULTS,
)

_TYPES = {"city": {"type": "string"}, "days": {"type": "integer"}, "zip": {"type": "string"}}
_WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": _TYPES}}
_TOOLS: list[Any] = [{"type": "function", "function": _WEATHER}]


class Replies(Case):
    def reply(self, template: dict[str, object] | None = None, **request: Any) -> Choice:
        extra = {"chat_template_kwargs": template} if template else None
        return self.chat(model=RECITER, extra_body=extra, **request).choices[0]

    def check(self, choice: Choice, reasoning: str | None, content: str | None, end: str) -> None:
        found = reasoning_of(choice.message), choice.message.content or None, choice.finish_reason
        self.assertEqual(found, (reasoning, content, end))

    def test_thinking_is_split_off_whoever_opens_it(self) -> None:
        self.check(self.reply(), REASONING, GREETING, "stop")
        self.check(self.reply({"open_thinking": True}), REASONING, GREETING, "stop")

    def test_the_template_can_switch_thinking_off(self) -> None:
        self.check(self.reply({"enable_thinking": False}), None, GREETING, "stop")

    def test_an_answer_may_end_while_thinking(self) -> None:
        choice = self.reply(max_tokens=6)
        reasoning = reasoning_of(choice.message)
        self.assertTrue(reasoning and REASONING.startswith(reasoning), reasoning)
        self.check(choice, reasoning, None, "length")

    def test_a_stop_string_may_span_tokens_and_split_them(self) -> None:
        self.check(self.reply(stop="界! How"), REASONING, "Grüß dich, 世", "stop")

    def round_trip(self, message: Any) -> None:
        calls = message.tool_calls
        self.assertEqual([call.function.name for call in calls], ["weather", "weather"])
        self.assertEqual([json.loads(call.function.arguments) for call in calls], ARGUMENTS)
        self.assertNotEqual(calls[0].id, calls[1].id)
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": result}
            for call, result in zip(calls, RESULTS, strict=True)
        ]
        # Programs send the message back as it is, or as a dictionary with all its nulls.
        for sent in (message, message.model_dump()):
            answer = self.reply(messages=[*HELLO, sent, *results], tools=_TOOLS)
            self.check(answer, None, FORECAST, "stop")

    def test_hermes_calls_go_there_and_back(self) -> None:
        choice = self.reply(tools=_TOOLS)
        self.check(choice, "Two cities, two calls.", None, "tool_calls")
        self.round_trip(choice.message)

    def test_xml_calls_go_there_and_back(self) -> None:
        choice = self.reply({"call_format": "xml"}, tools=_TOOLS, tool_choice="auto")
        self.check(choice, None, REMARK, "tool_calls")
        self.round_trip(choice.message)

    def test_streamed_calls_go_there_and_back(self) -> None:
        with self.client.chat.completions.stream(
            model=RECITER, messages=HELLO, tools=_TOOLS
        ) as stream:
            message = stream.get_final_completion().choices[0].message
        self.round_trip(message)

    def test_a_call_that_is_cut_off_is_content(self) -> None:
        choice = self.reply({"call_format": "xml"}, tools=_TOOLS, max_tokens=16)
        self.assertEqual((choice.message.tool_calls, choice.finish_reason), (None, "length"))
        self.assertRegex(choice.message.content or "", f"^{REMARK}\n\n<tool_call>\n<function=")

    def test_tools_can_be_withheld(self) -> None:
        self.assertIsNone(self.reply(tools=_TOOLS, tool_choice="none").message.tool_calls)
