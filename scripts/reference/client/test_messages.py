"""`/v1/messages`, with requests in the shape of Claude Code's. The client checks every type."""

import unittest
import uuid

import anthropic

from reference.client.agent_model import FORECAST, GREETING, PLACE, THOUGHT

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Tells the temperature.", "input_schema": CITY}
CACHED = {"cache_control": {"type": "ephemeral"}}


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def result(call_id, content):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content}


def essence(message):
    blocks = [it.model_dump(exclude={"id"}, exclude_none=True) for it in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


class Messages(unittest.TestCase):
    maxDiff = None

    def setUp(self):
        self.client = self.enterContext(anthropic.Anthropic(_strict_response_validation=True))

    def ask(self, *messages, max_tokens=128_000, stop_sequences=(), **changes):
        """Streams as Claude Code does, and checks that against the whole message and the count."""
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={uuid.uuid4()};"
        request = {
            "model": "claude-opus-5",
            "system": [text(billing), text("You work in a terminal. " * 8) | CACHED],
            "messages": messages,
            "tools": [WEATHER],
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "betas": ["claude-code-20250219"],
            "timeout": 300,
            **changes,
        }
        api = self.client.beta.messages
        count = api.count_tokens(**request).input_tokens
        request |= {"max_tokens": max_tokens, "stop_sequences": list(stop_sequences)}
        with api.stream(**request, metadata={"user_id": str(uuid.uuid4())}) as stream:
            streamed = stream.get_final_message()
        self.assertEqual(essence(api.create(**request)), essence(streamed))
        self.assertEqual(prompt_tokens(streamed), count)
        return streamed

    def test_a_round_trip_uses_the_cache_whatever_the_billing_block_says(self):
        history = [user(text("Use weather.")), {"role": "system", "content": [text("On Linux.")]}]
        first = self.ask(*history)
        thought, call = first.content
        self.assertEqual((thought.thinking, call.input), (THOUGHT, PLACE))
        self.assertEqual(first.stop_reason, "tool_use")

        history += [{"role": "assistant", "content": first.content}]
        second = self.ask(*history, user(result(call.id, "9 degrees"), text("Go on.") | CACHED))
        self.assertEqual([block.text for block in second.content], [FORECAST])
        self.assertGreater(second.usage.cache_read_input_tokens, prompt_tokens(first) - 128)

    def test_thinking_is_off_unless_asked_for(self):
        for thinking in (anthropic.omit, {"type": "disabled"}):
            (call,) = self.ask(user(text("Use weather.")), thinking=thinking).content
            self.assertEqual(call.input, PLACE)

    def test_a_deferred_tool_is_offered_once_it_is_loaded(self):
        question, tools = user(text("Use weather.")), [WEATHER | {"defer_loading": True}]
        search = {"type": "tool_use", "id": "toolu_1", "name": "ToolSearch", "input": {}}
        found = result("toolu_1", [{"type": "tool_reference", "tool_name": "weather"}])

        def change(kind, tool):
            return {"role": "system", "content": [{"type": kind, "tool": tool}]}

        added = change("tool_addition", {"type": "tool_definition", "definition": WEATHER})
        removed = change("tool_removal", {"type": "tool_reference", "name": "weather"})
        for later, stop_reason in [
            ([], "end_turn"),
            ([{"role": "assistant", "content": [search]}, user(found)], "tool_use"),
            ([added], "tool_use"),
            ([added, removed], "end_turn"),
        ]:
            self.assertEqual(self.ask(question, *later, tools=tools).stop_reason, stop_reason)

    def test_an_answer_says_why_it_stopped(self):
        stopped = self.ask(user(text("Hi")), stop_sequences=["x", " there"])
        self.assertEqual((stopped.stop_reason, stopped.stop_sequence), ("stop_sequence", " there"))
        self.assertEqual(stopped.content[0].text, GREETING.split(" ")[0])
        self.assertEqual(self.ask(user(text("Hi")), max_tokens=1).stop_reason, "max_tokens")

    def test_a_call_that_is_cut_is_not_offered_for_running(self):
        request = {"model": "m", "max_tokens": 99, "tools": [WEATHER], "stop_sequences": ["slo"]}
        answer = self.client.messages.create(messages=[user(text("Use weather."))], **request)
        self.assertEqual([block.type for block in answer.content], ["text"])
        self.assertTrue(answer.content[0].text.endswith('{"city": "O'))
        self.assertEqual(answer.stop_reason, "stop_sequence")

    def test_what_comes_with_a_result_starts_no_turn_and_ends_no_session(self):
        call = {"type": "tool_use", "id": "1", "name": "weather", "input": PLACE}
        history = [user(text("Hi")), {"role": "assistant", "content": [call]}]
        note = text("<system-reminder>9 degrees</system-reminder>")
        pdf = {"type": "document", "source": {"type": "base64", "data": "JVBERg=="}}
        svg = {"type": "image", "source": {"type": "base64", "data": "PHN2Zy8+"}}
        answer = self.ask(*history, user(result("1", [svg, pdf]), pdf, note))
        self.assertEqual(answer.content[0].text, FORECAST)

    def test_a_last_assistant_message_is_continued(self):
        # The script that its last character cues.
        answer = self.ask(user(text("Hi")), {"role": "assistant", "content": "Say F"})
        self.assertEqual(answer.content[0].text, FORECAST)

    def test_errors_have_the_apis_own_shape(self):
        request = {"model": "m", "max_tokens": 1, "messages": [user(text("Hi"))]}
        web_search = {"type": "web_search_20250305", "name": "web_search"}
        for client, changes, kind, words in [
            (self.client.copy(api_key="wrong"), {}, "authentication_error", "is wrong"),
            (self.client, {"tools": [web_search]}, "invalid_request_error", "tools[0].type"),
            (self.client, {"system": "a" * 5000}, "invalid_request_error", "prompt is too long"),
        ]:
            with self.subTest(words), self.assertRaises(anthropic.APIStatusError) as caught:
                client.messages.create(**request | changes)
            body = caught.exception.body
            self.assertEqual((body["type"], body["error"]["type"]), ("error", kind))
            self.assertIn(words, body["error"]["message"])

    def test_the_model_is_listed(self):
        (listed,) = self.client.models.list()
        self.assertEqual(self.client.models.retrieve("claude-opus-5").id, listed.id)
