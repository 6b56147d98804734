"""Asks a running `serve` for answers to varied schemas, and has jsonschema judge those that end."""

import argparse
import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, Request, build_opener

from jsonschema import Draft202012Validator, ValidationError

from reference.client.schemas import schema
from reference.shapes import Json

_TEMPERATURE = 1.5
_CLIENTS = 16


def _post(url: str, request: Json) -> Json:
    headers = {"Content-Type": "application/json"}
    post = Request(f"{url}/v1/chat/completions", json.dumps(request).encode(), headers)
    with build_opener(ProxyHandler({})).open(post) as response:
        choice: Json = json.load(response)["choices"][0]
    return choice


def _judge(seed: int, options: argparse.Namespace) -> str:
    """Every fourth schema is a strict tool's, if it can be."""
    wanted = schema(seed)
    request: Json = {
        "messages": [{"role": "user", "content": "Make up an example."}],
        "temperature": _TEMPERATURE,
        "seed": seed,
        "max_tokens": options.max_tokens,
    }
    is_call = options.tools and seed % 4 == 3 and wanted.get("type") == "object"
    if is_call:
        function = {"name": "save", "parameters": wanted, "strict": True}
        request["tools"] = [{"type": "function", "function": function}]
        request["tool_choice"] = {"type": "function", "function": {"name": "save"}}
    else:
        request["response_format"] = {"type": "json_schema", "json_schema": {"schema": wanted}}
    choice = _post(options.url, request)
    if choice["finish_reason"] == "length":
        return "cut off"
    message = choice["message"]
    validator = Draft202012Validator(wanted, format_checker=Draft202012Validator.FORMAT_CHECKER)
    try:
        text = message["tool_calls"][0]["function"]["arguments"] if is_call else message["content"]
        validator.validate(json.loads(text))
    except (KeyError, ValueError, ValidationError) as error:
        print(f"schema {seed}: {error}\n{json.dumps(wanted)}\n{message}", file=sys.stderr)
        return "invalid"
    return "valid"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--max-tokens", type=int, default=400)
    parser.add_argument("--no-tools", dest="tools", action="store_false")
    options = parser.parse_args()
    with ThreadPoolExecutor(_CLIENTS) as pool:
        verdicts = Counter(pool.map(lambda seed: _judge(seed, options), range(options.count)))
    print(", ".join(f"{verdicts[it]} {it}" for it in ("valid", "invalid", "cut off")))
    # Answers that never end would prove nothing.
    sys.exit(verdicts["invalid"] > 0 or verdicts["valid"] < options.count // 2)


if __name__ == "__main__":
    main()
