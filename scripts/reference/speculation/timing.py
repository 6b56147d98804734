"""Times the same requests on two servers in turn, of which one does not speculate."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median

from reference.gpu_check.harness import CheckError, Harness
from reference.gpu_check.server import Server, serve
from reference.processes import Command
from reference.shapes import Json
from reference.speculation.prompts import EDIT, EDIT_BEGUN, QUESTIONS

_EDIT_TOKENS, _WARM_UP_TOKENS = 700, 48


@dataclass(frozen=True)
class _Answer:
    text: str
    # Those after the first, and the time that they took.
    decoded_tokens: int
    seconds: float


def _request(prompt: str, tokens: int, **options: object) -> Json:
    messages = [{"role": "user", "content": prompt}]
    return {"messages": messages, "max_tokens": tokens, "temperature": 0, **options}


def editing() -> dict[str, list[Json]]:
    """The whole answer, and the rest of the file once the edit has been begun for the model."""
    rest = _request(
        EDIT, _EDIT_TOKENS, stop="```", continue_final_message=True, add_generation_prompt=False
    )
    rest["messages"].append({"role": "assistant", "content": EDIT_BEGUN})
    return {"whole answer": [_request(EDIT, _EDIT_TOKENS)], "begun answer": [rest]}


def chat(tokens: int, **options: object) -> list[Json]:
    return [_request(text, tokens, seed=seed, **options) for seed, text in enumerate(QUESTIONS)]


def _ask(server: Server, request: Json) -> _Answer:
    pieces, arrivals = [], []
    usage: Json = {}
    for chunk in server.chunks(request | {"stream_options": {"include_usage": True}}):
        usage = chunk.get("usage") or usage
        if text := "".join(choice["delta"].get("content") or "" for choice in chunk["choices"]):
            pieces.append(text)
            arrivals.append(time.monotonic())
    if not arrivals:
        raise CheckError("an answer has no text")
    return _Answer("".join(pieces), usage["completion_tokens"] - 1, time.monotonic() - arrivals[0])


def _rate(answers: list[_Answer]) -> float:
    return sum(it.decoded_tokens for it in answers) / sum(it.seconds for it in answers)


@dataclass(frozen=True)
class Servers:
    plain: Server
    speculating: Server

    def compare(self, requests: list[Json], rounds: int) -> Json:
        """Each request runs alone. Fails if any text differs between the servers."""
        servers = self.plain, self.speculating
        for server in servers:
            _ask(server, requests[0] | {"max_tokens": _WARM_UP_TOKENS})
        before, rates = self.speculating.drafts(), []
        for _ in range(rounds):
            pairs = [[_ask(server, request) for server in servers] for request in requests]
            if differing := [at for at, (one, other) in enumerate(pairs) if one.text != other.text]:
                raise CheckError(f"the answers to requests {differing} differ with speculation")
            rates.append([_rate([pair[side] for pair in pairs]) for side in range(2)])
        counts = {key: count - before[key] for key, count in self.speculating.drafts().items()}
        return {
            "plain_tokens_per_s": median(plain for plain, _ in rates),
            "tokens_per_s": median(own for _, own in rates),
            "speed_up": median(own / plain for plain, own in rates),
            "rounds": rates,
            **counts,
            "decoded_tokens": rounds * sum(plain.decoded_tokens for plain, _ in pairs),
            "texts": [plain.text for plain, _ in pairs],
        }


@contextmanager
def servers(harness: Harness, name: str, options: Command, drafter: Command) -> Iterator[Servers]:
    options = [*options, "--ranks", 1, "--context", 2048]
    with (
        serve(harness, f"{name}-off", [*options, "--speculate", "off"]) as plain,
        serve(harness, f"{name}-auto", [*options, "--speculate", "auto", *drafter]) as speculating,
    ):
        yield Servers(plain, speculating)


def summary(figures: Json) -> str:
    return (
        "{speed_up:.2f}x: {tokens_per_s:.1f} tokens/s against {plain_tokens_per_s:.1f}, with equal "
        "texts; {accepted_tokens} of {drafted_tokens} drafts accepted, in {decoded_tokens} tokens"
    ).format_map(figures)
