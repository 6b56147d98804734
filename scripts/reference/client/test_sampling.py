"""Chat and completions on random weights, whose text is full of broken characters."""

import math
from typing import Any

from openai.types import Completion

from reference.client.case import HELLO, RANDOM_MODEL, Case


class Chat(Case):
    def texts(self, **request: Any) -> list[str]:
        answer = self.chat(model=RANDOM_MODEL, max_tokens=24, **request)
        return [choice.message.content or "" for choice in answer.choices]

    def test_usage_counts_the_template_and_every_choice(self) -> None:
        answer = self.chat(model=RANDOM_MODEL, max_completion_tokens=5, n=3)
        assert answer.usage and answer.system_fingerprint
        self.assertEqual(answer.model, RANDOM_MODEL)
        ends = [(choice.index, choice.finish_reason) for choice in answer.choices]
        self.assertEqual(ends, [(0, "length"), (1, "length"), (2, "length")])
        # Three special tokens, and one for each byte.
        prompt = 3 + len("user\nHello\nassistant\n")
        usage = answer.usage
        counts = usage.prompt_tokens, usage.completion_tokens, usage.total_tokens
        self.assertEqual(counts, (prompt, 15, prompt + 15))

    def test_the_seed_decides_the_draws(self) -> None:
        texts = self.texts(seed=7, n=2)
        self.assertEqual(self.texts(seed=7, n=2), texts)
        self.assertEqual(len({*texts, *self.texts(seed=8, n=2)}), 4)
        self.assertEqual(self.texts(seed=7, temperature=0), self.texts(seed=8, temperature=0))

    def test_without_a_seed_answers_differ(self) -> None:
        create = self.client.chat.completions.create
        answers = [create(model=RANDOM_MODEL, messages=HELLO, max_tokens=24) for _ in range(4)]
        self.assertGreater(len({answer.choices[0].message.content for answer in answers}), 1)

    def test_a_stop_string_ends_only_its_own_choice(self) -> None:
        first, second = self.texts(n=2)
        stop = first[8:13]
        self.assertNotIn(stop, second)
        self.assertEqual(self.texts(n=2, stop=["never", stop]), [first.partition(stop)[0], second])

    def test_content_may_come_in_parts(self) -> None:
        parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
        self.assertEqual(self.texts(messages=parts), self.texts())

    def test_logprobs_spell_the_text_and_rank_the_greedy_token_first(self) -> None:
        request = {"max_tokens": 12, "temperature": 0, "logprobs": True, "top_logprobs": 3}
        [choice] = self.chat(model=RANDOM_MODEL, **request).choices
        assert choice.logprobs and choice.logprobs.content
        tokens = choice.logprobs.content
        spelt = bytes(byte for token in tokens for byte in token.bytes or [])
        self.assertEqual(spelt.decode(errors="replace"), choice.message.content)
        for token in tokens:
            top = [each.logprob for each in token.top_logprobs]
            self.assertEqual((len(top), top[0]), (3, token.logprob))
            self.assertEqual(top, sorted(top, reverse=True))
            self.assertLess(sum(map(math.exp, top)), 1)


class Completions(Case):
    def complete(self, **request: Any) -> Completion:
        """Asks twice, and checks that the chunks join into the unstreamed answer."""
        request = {"model": RANDOM_MODEL, "prompt": "Once", "seed": 1, **request}
        whole: Completion = self.client.completions.create(**request)
        # The client's type for a chunk is that of a whole answer, with no room for a null reason.
        self.client._strict_response_validation = False
        streamed: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = self.client.completions.create(**request | streamed)
        self.client._strict_response_validation = True

        self.assertEqual((last.choices, last.usage), ([], whole.usage))
        for choice in whole.choices:
            parts = [part for each in chunks for part in each.choices if part.index == choice.index]
            self.assertEqual("".join(part.text for part in parts), choice.text)
            reasons = [part.finish_reason for part in parts]
            self.assertEqual(reasons, [None] * (len(parts) - 1) + [choice.finish_reason])
            if choice.logprobs:
                lists = [part.logprobs.token_logprobs for part in parts if part.logprobs]
                joined = [value for values in lists for value in values]
                self.assertEqual(joined, choice.logprobs.token_logprobs)
        return whole

    def test_the_prompt_is_taken_as_it_is(self) -> None:
        answer = self.complete(n=2, max_tokens=6)
        assert answer.usage
        self.assertEqual((answer.usage.prompt_tokens, answer.usage.completion_tokens), (4, 12))
        self.assertNotEqual(answer.choices[0].text, answer.choices[1].text)

    def test_a_chat_is_the_completion_of_its_template(self) -> None:
        prompt = "<|start|>user\nHello<|end|>\n<|start|>assistant\n"
        [completed] = self.complete(prompt=prompt, max_tokens=20).choices
        [answered] = self.chat(model=RANDOM_MODEL, max_tokens=20).choices
        self.assertEqual(completed.text, answered.message.content)

    def test_a_stop_string_is_left_out(self) -> None:
        text = self.complete(max_tokens=24).choices[0].text
        [choice] = self.complete(max_tokens=24, stop=text[8:13]).choices
        self.assertEqual((choice.text, choice.finish_reason), (text[:8], "stop"))

    def test_logprobs_come_as_lists(self) -> None:
        [choice] = self.complete(max_tokens=8, temperature=0, logprobs=2).choices
        assert choice.logprobs and choice.logprobs.top_logprobs and choice.logprobs.tokens
        best = [max(top.values()) for top in choice.logprobs.top_logprobs]
        self.assertEqual(choice.logprobs.token_logprobs, best)
        self.assertEqual((len(choice.logprobs.tokens), len(best)), (8, 8))
