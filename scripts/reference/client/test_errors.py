"""The list of models, and refusals as the client's own exceptions."""

from typing import Any

from openai import AuthenticationError, BadRequestError, NotFoundError

from reference.client.case import HELLO, RANDOM_MODEL, RECITER, Case, connect


class Errors(Case):
    def ask(self, **request: Any) -> None:
        request = {"model": RANDOM_MODEL, "messages": HELLO, "max_tokens": 1, **request}
        self.client.chat.completions.create(**request)

    def test_only_the_listed_models_are_served(self) -> None:
        self.assertEqual([model.id for model in self.client.models.list()], [RANDOM_MODEL, RECITER])
        self.assertEqual(self.client.models.retrieve(RECITER).id, RECITER)
        self.assertRaises(NotFoundError, self.client.models.retrieve, "other")
        with self.assertRaises(NotFoundError) as caught:
            self.ask(model=f"{RECITER}/.")
        self.assertEqual(caught.exception.code, "model_not_found")

    def test_a_wrong_key_is_refused(self) -> None:
        with connect("wrong") as wrong_key:
            self.assertRaises(AuthenticationError, wrong_key.models.list)

    def test_a_parameter_is_refused_by_name_before_any_stream_begins(self) -> None:
        refused: dict[str, object] = {
            "temperature": -1,
            "n": 0,
            "messages": [],
            "response_format": "xml",
            "extra_body": {"colour": "blue"},
        }
        for name, value in refused.items():
            for stream in (False, True):
                with self.subTest(name, stream=stream):
                    with self.assertRaises(BadRequestError) as caught:
                        self.ask(**{name: value}, stream=stream)
                    error = caught.exception
                    param = "colour" if name == "extra_body" else name
                    self.assertEqual((error.type, error.param), ("invalid_request_error", param))

    def test_a_prompt_past_the_context_is_refused(self) -> None:
        with self.assertRaises(BadRequestError) as caught:
            self.ask(messages=[{"role": "user", "content": "a" * 600}], stream=True)
        self.assertEqual(caught.exception.code, "context_length_exceeded")
