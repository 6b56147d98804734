"""A running `serve`."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse

from reference.gpu_check.harness import CheckError, Harness
from reference.processes import Command, Process
from reference.shapes import Json


@dataclass(frozen=True)
class Server:
    process: Process
    connection: HTTPConnection

    def post(self, path: str, request: Json) -> HTTPResponse:
        headers = {"Content-Type": "application/json"}
        self.connection.request("POST", path, json.dumps(request), headers)
        response = self.connection.getresponse()
        if response.status != 200:
            raise CheckError(f"serve answered {response.status}: {response.read().decode()}")
        return response


def on_ranks(harness: Harness, ranks: int) -> Command:
    sharing = ["--share-gpu"] if harness.device == "cuda" else ["--threads", "1"]
    return ["--ranks", ranks, "--step-timeout", 120, *sharing]


@contextmanager
def serve(harness: Harness, name: str, options: Command) -> Iterator[Server]:
    arguments = ["serve", *options, "--listen", "127.0.0.1:0"]
    process = harness.product.start(arguments, harness.logs / name)

    def addresses() -> list[str]:
        return re.findall(r"listening on http://([\d.:]+)\s", process.stderr())

    try:
        process.wait_until(addresses, harness.timeout, "never listened")
        yield Server(process, HTTPConnection(addresses()[0], timeout=harness.timeout))
        process.child.terminate()
        process.child.wait(harness.timeout)
    finally:
        process.kill()
