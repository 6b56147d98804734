"""How each release of the stock worker runs transformers."""

import os
from dataclasses import dataclass

from reference.shapes import Json


@dataclass(frozen=True)
class Release:
    version: str
    transformers: str
    # Under tensor parallel or with images it leaves the token ids on the CPU.
    samples_on_host: bool
    # Whether any end token is reported as `stop`, and not only the tokenizer's.
    stops_on_any_end: bool
    has_distributed_config: bool
    # Names the folder that holds its transformers, where that is not this Python's own.
    folder_variable: str | None = None

    def packages(self) -> list[str]:
        """What its processes must find first."""
        if self.folder_variable is None:
            return []
        if folder := os.environ.get(self.folder_variable):
            return [folder]
        raise LookupError(
            f"set {self.folder_variable} to a folder that holds transformers {self.transformers}"
        )

    def task(self, task: Json) -> Json:
        return {"version": self.version, **task}


V3_5 = Release(
    "3.5.0", "5.14.1", samples_on_host=True, stops_on_any_end=False, has_distributed_config=False
)
V3_8 = Release(
    "3.8.0",
    "5.19.0",
    samples_on_host=False,
    stops_on_any_end=True,
    has_distributed_config=True,
    folder_variable="CRYNUX_TESTS_TRANSFORMERS_5_19",
)


def release_of(task: Json) -> Release:
    return {V3_5.version: V3_5, V3_8.version: V3_8}[task.get("version", V3_5.version)]
