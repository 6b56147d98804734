"""The server under test, which the environment names."""

import os
import unittest
from typing import Any

from openai import DefaultHttpxClient, OpenAI
from openai.types.chat import ChatCompletion

from reference.shapes import Json

RANDOM_MODEL, RECITER = os.environ["RANDOM_MODEL"], os.environ["RECITER"]
HELLO: list[Any] = [{"role": "user", "content": "Hello"}]


def connect(api_key: str = os.environ["SERVER_KEY"]) -> OpenAI:
    return OpenAI(
        base_url=f"{os.environ['SERVER_URL']}/v1",
        api_key=api_key,
        max_retries=0,
        # No proxy stands between us and loopback.
        http_client=DefaultHttpxClient(trust_env=False),
        # Otherwise the client takes answers of any shape.
        _strict_response_validation=True,
    )


def reasoning_of(message: Any) -> str | None:
    return getattr(message, "reasoning_content", None)


def _essence(completion: ChatCompletion) -> list[Json]:
    """What streaming must not change."""
    return [
        {
            "index": choice.index,
            "role": choice.message.role,
            "content": choice.message.content or None,
            "reasoning": reasoning_of(choice.message),
            "calls": [
                (call.function.name, call.function.arguments)
                for call in choice.message.tool_calls or []
                if call.type == "function"
            ],
            "logprobs": choice.logprobs and choice.logprobs.content,
            "finish_reason": choice.finish_reason,
            # The second of two equal requests finds its prompt cached.
            "usage": completion.usage
            and completion.usage.model_dump(exclude={"prompt_tokens_details"}),
            "fingerprint": completion.system_fingerprint,
        }
        for choice in completion.choices
    ]


class Case(unittest.TestCase):
    maxDiff = None

    def setUp(self) -> None:
        self.client = connect()
        self.addCleanup(self.client.close)

    def chat(self, **request: Any) -> ChatCompletion:
        """Asks twice, and checks that the client joins the chunks into the unstreamed answer."""
        request = {"messages": HELLO, "seed": 1, **request}
        whole: ChatCompletion = self.client.chat.completions.create(**request)
        usage: Any = {"include_usage": True}
        with self.client.chat.completions.stream(**request, stream_options=usage) as stream:
            joined = stream.until_done().current_completion_snapshot
        self.assertEqual(_essence(joined), _essence(whole))
        return whole
