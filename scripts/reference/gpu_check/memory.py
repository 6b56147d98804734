"""The host memory of a rank that loads a checkpoint of more than twice its allowance."""

from reference.gpu_check.harness import CheckError, Harness
from reference.loading import GB, checkpoint_bytes, measure_loading

_LAYERS = 16
_LIMIT = 4 * GB


def _within_limit(peak: int, checkpoint: int) -> str:
    if not peak:
        raise CheckError("the system did not show this figure")
    detail = f"{peak / GB:.2f} GB for a checkpoint of {checkpoint / GB:.2f} GB"
    if peak >= _LIMIT:
        raise CheckError(detail)
    return detail


def run(harness: Harness) -> None:
    model = harness.models.real(_LAYERS)
    [rank] = measure_loading(harness.product, model, 1, harness.logs / "memory", harness.timeout)
    harness.figures["memory"] = rank
    for kind, key in (("private", "private_bytes"), ("resident", "peak_rss_bytes")):
        name = f"memory: peak {kind} under {_LIMIT // GB} GB"
        harness.check(name, _within_limit, rank[key], checkpoint_bytes(model))
