"""Tool round trips and structured output, with each client's default settings."""

import json
import unittest

import anthropic
import openai
from pydantic import BaseModel
from pydantic_ai import Agent

from reference.client.agent_model import FORECAST, GREETING, PLACE

QUESTION = [{"role": "user", "content": "Use weather."}]
AS_JSON = [{"role": "user", "content": "Name a city as JSON."}]


class Place(BaseModel):
    city: str


def weather(city: str) -> str:
    """Tells the temperature."""
    return "9 degrees" if city == PLACE["city"] else "no such city"


class Defaults(unittest.TestCase):
    def test_openai_chat_completions(self):
        client = self.enterContext(openai.OpenAI())
        request = {
            "model": "gpt-5",
            "tools": [openai.pydantic_function_tool(Place, name="weather")],
        }
        message = client.chat.completions.parse(messages=QUESTION, **request).choices[0].message
        (call,) = message.tool_calls
        output = weather(call.function.parsed_arguments.city)
        result = {"role": "tool", "tool_call_id": call.id, "content": output}
        answer = client.chat.completions.parse(messages=[*QUESTION, message, result], **request)
        self.assertEqual(answer.choices[0].message.content, FORECAST)

        answer = client.chat.completions.parse(model="o3", messages=AS_JSON, response_format=Place)
        self.assertEqual(answer.choices[0].message.parsed, Place(**PLACE))

    def test_openai_responses(self):
        client = self.enterContext(openai.OpenAI())
        request = {
            "model": "gpt-5",
            "tools": [openai.pydantic_function_tool(Place, name="weather")],
        }
        items = client.responses.parse(input=QUESTION, **request).output
        output = weather(**json.loads(items[-1].arguments))
        result = {"type": "function_call_output", "call_id": items[-1].call_id, "output": output}
        answer = client.responses.parse(input=[*QUESTION, *items, result], **request)
        self.assertEqual(answer.output_text, FORECAST)

        answer = client.responses.parse(model="o3", input=AS_JSON, text_format=Place)
        self.assertEqual(answer.output_parsed, Place(**PLACE))
        self.assertEqual(client.responses.create(model="o3", input="Hi").output_text, GREETING)

    def test_anthropic(self):
        client = self.enterContext(anthropic.Anthropic())
        request = {"model": "claude-opus-5", "max_tokens": 1024}
        tools = [anthropic.beta_tool(weather)]
        runner = client.beta.messages.tool_runner(messages=QUESTION, tools=tools, **request)
        first, last = runner
        self.assertEqual([block.input for block in first.content], [PLACE])
        self.assertEqual((first.stop_reason, last.stop_reason), ("tool_use", "end_turn"))
        self.assertEqual(last.content[0].text, FORECAST)

        answer = client.messages.parse(messages=AS_JSON, output_format=Place, **request)
        self.assertEqual(answer.parsed_output, Place(**PLACE))

    def test_pydantic_ai(self):
        for model in ("openai:local", "openai-chat:local", "anthropic:local"):
            with self.subTest(model):
                answer = Agent(model, tools=[weather]).run_sync("Use weather.")
                self.assertEqual(answer.output, FORECAST)
                answer = Agent(model, output_type=Place).run_sync("Use final_result.")
                self.assertEqual(answer.output, Place(**PLACE))
