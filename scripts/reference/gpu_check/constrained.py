"""Schemas and OpenAI's penalties through `serve`: equal answers on any ranks, and their speed.

A mask costs what the vocabulary makes it cost, so the random models get the tokens of a real one.
"""

import base64
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median

from reference.files import read_json
from reference.gpu_check.harness import CheckError, Harness
from reference.gpu_check.server import Server, on_ranks, serve
from reference.gpu_check.speed import against_target
from reference.gpu_check.streams import Stream
from reference.processes import Command
from reference.rank_memory import children_of
from reference.shapes import STOP, Json
from reference.tokenizer import byte_symbols

_VOCABULARY = "CRYNUX_TESTS_VOCABULARY"
_SHARE, _ROUNDS, _CLIENTS = 0.9, 3, (1, 16)
_TIMED_TOKENS = {"cuda": 512, "cpu": 64}
_COMPARED_TOKENS, _BEFORE_KILL = 400, 80
_MESSAGES = [{"role": "user", "content": "List the orders."}]
_CONTEXT = ["--context", "2048"]
_RUNS = [(1, "device-map"), (2, "tensor-parallel"), (2, "device-map")]


def _object(**properties: Json) -> Json:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


_ORDER = _object(
    id={"type": "integer", "minimum": 1, "maximum": 99999},
    status={"enum": ["pending", "paid", "shipped", "cancelled"]},
    customer=_object(name={"type": "string", "maxLength": 40}, is_member={"type": "boolean"}),
    placed={"type": "string", "format": "date"},
    total={"type": "number", "minimum": 0},
    note={"anyOf": [{"type": "string"}, {"type": "null"}]},
    summary={"type": "string"},
)
# No answer is long enough to complete it.
_ORDERS = _object(orders={"type": "array", "items": _ORDER, "minItems": 100})
_LABEL = _object(status=_ORDER["properties"]["status"], customer=_ORDER["properties"]["customer"])
_PENALTIES: Json = {
    "presence_penalty": 1.5,
    "frequency_penalty": 0.5,
    "logit_bias": {str(token): -100 if token % 2 else 1 for token in range(STOP + 1, STOP + 51)},
}


def _constrained(schema: Json) -> Json:
    """Random weights would never close a string, so its quote is made likely."""
    described = {"name": "answer", "strict": True, "schema": schema}
    return {
        "response_format": {"type": "json_schema", "json_schema": described},
        "logit_bias": {str(ord('"')): 13},
        "ignore_eos": False,
    }


def _with_vocabulary(harness: Harness, model: Path, name: str) -> Path:
    """The same model, whose tokens beyond the bytes are those of a `.tiktoken` file."""
    if _VOCABULARY not in os.environ:
        if harness.device == "cpu":
            return model
        raise CheckError(f"{_VOCABULARY} must name Qwen's qwen.tiktoken")
    lines = Path(os.environ[_VOCABULARY]).read_text().splitlines()
    words = [word for line in lines if len(word := base64.b64decode(line.split()[0])) > 1]
    tokenizer, symbols = read_json(model / "tokenizer.json"), byte_symbols()
    vocab = tokenizer["model"]["vocab"]
    pieces = ("".join(symbols[byte] for byte in word) for word in words)
    real = dict(zip(pieces, range(STOP + 1, len(vocab)), strict=False))
    tokenizer["model"]["vocab"] = {piece: at for piece, at in vocab.items() if at <= STOP} | real
    copy = harness.scratch / name
    copy.mkdir()
    for path in model.iterdir():
        if path.name != "tokenizer.json":
            (copy / path.name).symlink_to(path)
    (copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    return copy


def _complete(server: Server, tokens: int, seed: int, options: Json) -> Json:
    own = server.with_new_connection()
    request = {"messages": _MESSAGES, "max_tokens": tokens, "temperature": 1, "seed": seed}
    with closing(own.connection):
        answer: Json = json.load(own.post("/v1/chat/completions", request | options))
    return answer


def _answers(harness: Harness, server: Server, with_a_kill: bool) -> list[object]:
    """One after another, or all together while the last rank is killed."""
    cases: list[Json] = [
        _constrained(_LABEL) | {"n": 3},
        _constrained(_ORDERS) | {"n": 2, "top_k": 40, "top_p": 0.9, "presence_penalty": 1},
        _constrained(_ORDERS) | {"temperature": 0, "logprobs": True, "top_logprobs": 2},
        _PENALTIES | {"n": 2, "min_tokens": _COMPARED_TOKENS},
        {"ignore_eos": True},
    ]
    # It has loaded the model, and the kill finds the ranks.
    _complete(server, 1, 0, cases[0])
    with ThreadPoolExecutor(len(cases) if with_a_kill else 1) as pool:
        jobs = [pool.submit(_complete, server, _COMPARED_TOKENS, *it) for it in enumerate(cases)]
        if not with_a_kill:
            pool.shutdown()
        options = _constrained(_ORDERS) | {"frequency_penalty": 0.5}
        stream = Stream(server, _MESSAGES, _COMPARED_TOKENS, harness.timeout, options)
        if with_a_kill:
            stream.wait_for(_BEFORE_KILL)
            victim = max(children_of(server.process.child.pid))
            os.kill(victim, signal.SIGKILL)
            killed = time.monotonic()
            if max(stream.finish().gaps_after(killed), default=0) < 0.2:
                raise CheckError("the answer was complete before the kill took effect")
        choices = [job.result()["choices"] for job in jobs]
    for choice in choices[0]:
        if list(json.loads(choice["message"]["content"])) != _LABEL["required"]:
            raise CheckError(f"an answer does not fit its schema: {choice}")
    return [*choices, stream.finish().text]


def _equality(harness: Harness, model: Path, numerics: str) -> str:
    def run(ranks: int, mode: str, with_a_kill: bool) -> list[object]:
        name = f"constrained-{numerics}-{ranks}-{mode}{'-killed' * with_a_kill}"
        options: Command = ["--model", model, "--numerics", numerics, "--mode", mode]
        with serve(harness, name, [*options, *_CONTEXT, *on_ranks(harness, ranks)]) as server:
            return _answers(harness, server, with_a_kill)

    runs = _RUNS if numerics == "invariant" else _RUNS[:1]
    with ThreadPoolExecutor() as pool:
        disturbed = [pool.submit(run, *each, True) for each in runs]
        alone = run(*runs[0], False)
    for (ranks, mode), job in zip(runs, disturbed, strict=True):
        if differing := [at for at, answer in enumerate(job.result()) if answer != alone[at]]:
            raise CheckError(f"cases {differing} differ on {ranks} ranks, {mode}")
    return f"{len(alone)} requests alone equal them together and across a kill, on {runs}"


def _tokens_per_s(server: Server, clients: int, tokens: int, options: Json) -> float:
    """Over whole requests, so with the time to compile each schema."""
    start = time.monotonic()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(lambda at: _complete(server, tokens, at, options), range(clients)))
    seconds = time.monotonic() - start
    if any(answer["usage"]["completion_tokens"] != tokens for answer in answers):
        raise CheckError("an answer was short")
    return clients * tokens / seconds


def _speed(harness: Harness, server: Server, clients: int) -> str:
    schema = _constrained(_ORDERS)
    # The prompt shows the schema, so the others are made as long. A byte is a token there.
    long, short = (_complete(server, 1, 0, it)["usage"]["prompt_tokens"] for it in (schema, {}))
    message = {"role": "user", "content": _MESSAGES[0]["content"] + "." * (long - short)}
    free = {"messages": [message], "ignore_eos": True}
    kinds = {"free": free, "schema": schema, "penalties": _PENALTIES | free}
    harness.figures.setdefault("constrained", {})["prompt_tokens"] = long
    tokens = _TIMED_TOKENS[harness.device]
    # Masks within one long string would all come from llguidance's cache, so this is worth a look.
    [choice] = _complete(server, tokens, 0, schema)["choices"]
    harness.figures["constrained"]["answer"] = choice["message"]["content"]
    for options in kinds.values():
        _tokens_per_s(server, clients, tokens // 8, options)
    rounds = [
        {kind: _tokens_per_s(server, clients, tokens, options) for kind, options in kinds.items()}
        for _ in range(_ROUNDS)
    ]
    harness.figures["constrained"][f"{clients} at once"] = rounds
    rates = {kind: median(each[kind] for each in rounds) for kind in kinds}
    shares = {kind: rate / rates["free"] for kind, rate in rates.items()}
    detail = ", ".join(f"{kind} {rates[kind]:.1f} tokens/s ({shares[kind]:.1%})" for kind in kinds)
    return against_target(harness, min(shares.values()) >= _SHARE, detail)


def run(harness: Harness) -> None:
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(harness.models.whole) if harness.wants("speed") else None
        if harness.wants("equality"):
            model = _with_vocabulary(harness, harness.models.real(), "constrained-shallow")
            for numerics in ("invariant", "reference"):
                name = f"constrained: equality under {numerics}"
                harness.check(name, _equality, harness, model, numerics)
    if whole:
        model = _with_vocabulary(harness, whole.result(), "constrained-whole")
        options: Command = ["--model", model, "--ranks", 1, *_CONTEXT]
        with serve(harness, "constrained-speed", options) as server:
            for clients in _CLIENTS:
                name = f"constrained: speed, {clients} at {_SHARE:.0%} of free decoding"
                harness.check(name, _speed, harness, server, clients)
