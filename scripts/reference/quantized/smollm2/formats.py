"""The formats, and what writes each."""

from dataclasses import dataclass, field

from reference.shapes import Json


@dataclass(frozen=True)
class Format:
    # The module `by_PACKAGE` has the function.
    package: str
    arguments: Json = field(default_factory=dict)
    function: str = "write"


def _preset(package: str, preset: str, **changes: object) -> Format:
    return Format(package, {"preset": preset, **changes})


def _auto_round(export: str, bits: int, sym: bool) -> Format:
    return Format("auto_round", {"export": export, "bits": bits, "sym": sym})


_COMPRESSED = "compressed_tensors"
NEEDS_OLDER_RELEASE = "compressed-int4-g-idx"

FORMATS = {
    "fp8-block": Format("transformers"),
    "compressed-fp8-block": _preset(_COMPRESSED, "FP8_BLOCK"),
    "compressed-fp8-channel": _preset(_COMPRESSED, "FP8_DYNAMIC"),
    "compressed-int8-channel": _preset(_COMPRESSED, "W8A8"),
    "compressed-int8": _preset(_COMPRESSED, "W8A16", strategy="group", group_size=64),
    "compressed-int4": _preset(_COMPRESSED, "W4A16", group_size=64),
    "compressed-int4-asymmetric": _preset(_COMPRESSED, "W4A16_ASYM", group_size=32),
    NEEDS_OLDER_RELEASE: Format(_COMPRESSED, function="write_with_group_indices"),
    "compressed-nvfp4": _preset(_COMPRESSED, "NVFP4A16"),
    "modelopt-fp8": _preset("modelopt", "FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": _preset("modelopt", "NVFP4_DEFAULT_CFG"),
    "awq": Format("autoawq"),
    "gptq-desc-act": Format("auto_gptq"),
    "gptq-int8": _auto_round("auto_gptq", 8, sym=True),
    "auto-round": _auto_round("auto_round", 4, sym=True),
    "auto-round-asymmetric": _auto_round("auto_round", 4, sym=False),
    "auto-round-int3": _auto_round("auto_round", 3, sym=False),
}
