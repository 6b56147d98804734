"""`/v1/responses`, with requests in the shape of Codex's. The client checks every event's type."""

import json
import unittest
import uuid

import openai

from reference.client.agent_model import FORECAST, GREETING, PATCH, PLACE, THOUGHT

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "strict": False, "parameters": CITY}
MAPS = {"type": "namespace", "name": "maps", "description": "Places.", "tools": [WEATHER]}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /(.|\\n)+/"}
PATCHER = {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
TOOLS = [WEATHER, PATCHER, SEARCH, {"type": "web_search", "external_web_access": False}]


def message(role, *texts):
    content = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": f"msg_{uuid.uuid4()}", "role": role, "content": content}


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


class Responses(unittest.TestCase):
    maxDiff = None

    def setUp(self):
        self.client = self.enterContext(openai.OpenAI(_strict_response_validation=True))

    def ask(self, *items, **changes):
        """Streams as Codex does, and checks the events against the end and the whole response."""
        request = {
            "model": "gpt-5.5",
            "instructions": "You work in a terminal. " * 8,
            "input": [message("developer", "No network.", "Ask first."), *items],
            "tools": TOOLS,
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "reasoning": {"effort": "medium", "summary": "auto"},
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": str(uuid.uuid4()),
            "text": {"verbosity": "low"},
            "extra_body": {"client_metadata": {"turn_id": str(uuid.uuid4())}, "next_year": 1},
            **changes,
        }
        events = list(self.client.responses.create(**request, stream=True))
        final = events[-1].response
        self.assertEqual(events[0].type, "response.created")
        self.assertEqual(events[-1].type, f"response.{final.status}")
        self.assertEqual([event.sequence_number for event in events], list(range(len(events))))
        for index, item in enumerate(final.output):
            own = [event for event in events if getattr(event, "output_index", None) == index]
            self.assertEqual((own[0].type, own[0].item.id), ("response.output_item.added", item.id))
            self.assertEqual((own[-1].type, own[-1].item), ("response.output_item.done", item))
            self.assertLessEqual({event.item_id for event in own[1:-1]}, {item.id})
            if item.type != "tool_search_call":
                parts = getattr(item, "summary", None) or getattr(item, "content", None)
                text = parts[0].text if parts else getattr(item, "input", None) or item.arguments
                self.assertEqual("".join(getattr(event, "delta", "") for event in own), text)
        self.assertEqual(without_ids(self.client.responses.create(**request)), without_ids(final))
        self.events = events
        return final

    def test_a_round_trip_with_a_late_developer_message_uses_the_cache(self):
        question = message("user", "Use weather.")
        first = self.ask(question)
        thought, call = first.output
        self.assertEqual(thought.summary[0].text, THOUGHT)
        self.assertEqual((call.name, json.loads(call.arguments)), ("weather", PLACE))
        pieces = [it for it in self.events if it.type == "response.function_call_arguments.delta"]
        self.assertGreater(len(pieces), 1)

        result = {"type": "function_call_output", "call_id": call.call_id, "output": "9 degrees"}
        second = self.ask(question, thought, call, result, message("developer", "Be brief."))
        self.assertEqual(second.output_text, FORECAST)
        cached = second.usage.input_tokens_details.cached_tokens
        self.assertGreater(cached, first.usage.input_tokens - 128)

    def test_reasoning_is_content_unless_a_summary_is_asked_for_and_can_be_off(self):
        question = message("user", "Use weather.")
        self.assertEqual(self.ask(question, reasoning={}).output[0].content[0].text, THOUGHT)
        (call,) = self.ask(question, reasoning={"effort": "none"}).output
        self.assertEqual(call.type, "function_call")

    def test_a_custom_tool_takes_text(self):
        question = message("user", "Use apply_patch.")
        (call,) = self.ask(question).output
        self.assertEqual(
            (call.type, call.name, call.input), ("custom_tool_call", "apply_patch", PATCH)
        )
        result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "9 degrees"}
        self.assertEqual(self.ask(question, call, result).output_text, FORECAST)

    def test_a_search_loads_a_namespace(self):
        (search,) = self.ask(message("user", "Use tool_search.")).output
        self.assertEqual((search.type, search.arguments), ("tool_search_call", {"query": "rain"}))
        found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [MAPS]}
        history = [message("user", "Use maps__weather."), search, found]
        self.assertEqual(self.ask(history[0]).output_text, GREETING)
        (call,) = self.ask(*history).output
        self.assertEqual((call.namespace, call.name), ("maps", "weather"))

    def test_a_broken_call_and_an_image_in_the_history_end_no_session(self):
        call = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": '{"ci'}
        gif = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAkQBADs="
        output = [
            {"type": "input_text", "text": "9 degrees"},
            {"type": "input_image", "image_url": gif},
        ]
        output.append({"type": "input_file", "file_data": "data:application/pdf;base64,JVBERg=="})
        result = {"type": "function_call_output", "call_id": "1", "output": output}
        self.assertEqual(self.ask(message("user", "Hi"), call, result).output_text, FORECAST)

    def test_a_reference_to_reasoning_is_left_out(self):
        question = message("user", "Use weather.")
        first = self.ask(question)
        second = self.ask({"type": "item_reference", "id": first.output[0].id}, question)
        self.assertEqual(second.usage.input_tokens, first.usage.input_tokens)

    def test_a_cut_answer_is_incomplete(self):
        answer = self.ask(message("user", "Hi"), max_output_tokens=2)
        self.assertEqual((answer.status, answer.output[0].status), ("incomplete", "incomplete"))
        self.assertEqual(answer.incomplete_details.reason, "max_output_tokens")

    def test_a_call_that_is_cut_is_incomplete_in_a_stream_and_otherwise_text(self):
        request = {"model": "o3", "input": "Use weather.", "tools": [WEATHER]}
        request |= {"reasoning": {"effort": "none"}, "extra_body": {"stop": "slo"}}
        *_, last = self.client.responses.create(**request, stream=True)
        call, text = last.response.output
        self.assertEqual((call.status, call.arguments), ("incomplete", '{"city": "O'))
        (whole,) = self.client.responses.create(**request).output
        self.assertEqual(whole.content, text.content)

    def test_the_clients_own_helper_follows_the_stream(self):
        with self.client.responses.stream(model="o3", input="Use weather.", tools=[WEATHER]) as it:
            self.assertEqual(json.loads(it.get_final_response().output[1].arguments), PLACE)

    def test_what_needs_storage_or_a_hosted_tool_is_refused_by_name(self):
        for param, request in {
            "previous_response_id": {"previous_response_id": "resp_1"},
            "background": {"background": True},
            "input[0].type": {"input": [{"type": "item_reference", "id": "msg_1"}]},
            "tools[0].type": {"tools": [{"type": "code_interpreter"}]},
            "tools[0].name": {"tools": [MAPS | {"name": "n" * 257}]},
            "input": {"input": "a" * 5000},
        }.items():
            with self.subTest(param), self.assertRaises(openai.BadRequestError) as caught:
                self.client.responses.create(**{"model": "o3", "input": "Hi", **request})
            self.assertEqual(caught.exception.param, param)
