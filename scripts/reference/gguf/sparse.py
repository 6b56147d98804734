"""Writes Qwen3-32B in llama.cpp's Q4_K_M mix as a sparse GGUF file: a true header, and no weights.

It is for `plan` and `bench decode`, which read only the header. It needs no package.
"""

import argparse
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class BlockType(NamedTuple):
    number: int
    columns: int
    size: int


F32, Q4_K, Q6_K = BlockType(0, 1, 4), BlockType(12, 256, 144), BlockType(14, 256, 210)
_VOCAB, _HIDDEN, _INTERMEDIATE = 151936, 5120, 25600
_HEADS, _KV_HEADS, _HEAD_DIM = 64, 8, 128
_ALIGNMENT = 32


def _tensors(layers: int) -> Iterator[tuple[str, list[int], BlockType]]:
    """Shapes have their outputs first."""
    queries, keys = _HEADS * _HEAD_DIM, _KV_HEADS * _HEAD_DIM
    yield "token_embd", [_VOCAB, _HIDDEN], Q4_K
    yield "output_norm", [_HIDDEN], F32
    yield "output", [_VOCAB, _HIDDEN], Q6_K
    for layer in range(layers):
        # The first and the last eighth of the layers get more bits, and every third in between.
        is_outer = not layers // 8 <= layer < 7 * layers // 8
        mixed = Q6_K if is_outer or (layer - layers // 8) % 3 == 2 else Q4_K
        own = {
            "attn_norm": ([_HIDDEN], F32),
            "attn_q": ([queries, _HIDDEN], Q4_K),
            "attn_q_norm": ([_HEAD_DIM], F32),
            "attn_k": ([keys, _HIDDEN], Q4_K),
            "attn_k_norm": ([_HEAD_DIM], F32),
            "attn_v": ([keys, _HIDDEN], mixed),
            "attn_output": ([_HIDDEN, queries], Q4_K),
            "ffn_norm": ([_HIDDEN], F32),
            "ffn_gate": ([_INTERMEDIATE, _HIDDEN], Q4_K),
            "ffn_up": ([_INTERMEDIATE, _HIDDEN], Q4_K),
            "ffn_down": ([_HIDDEN, _INTERMEDIATE], mixed),
        }
        yield from ((f"blk.{layer}.{name}", *stored) for name, stored in own.items())


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def _value(value: str | float) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", 8) + _string(value)
    return struct.pack("<II", 4, value) if isinstance(value, int) else struct.pack("<If", 6, value)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def write_sparse(path: Path, layers: int = 64) -> None:
    metadata: dict[str, str | float] = {
        "general.architecture": "qwen3",
        "qwen3.block_count": layers,
        "qwen3.context_length": 40960,
        "qwen3.embedding_length": _HIDDEN,
        "qwen3.feed_forward_length": _INTERMEDIATE,
        "qwen3.attention.head_count": _HEADS,
        "qwen3.attention.head_count_kv": _KV_HEADS,
        "qwen3.attention.key_length": _HEAD_DIM,
        "qwen3.attention.value_length": _HEAD_DIM,
        "qwen3.attention.layer_norm_rms_epsilon": 1e-6,
        "qwen3.rope.freq_base": 1e6,
    }
    tensors = list(_tensors(layers))
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    header += b"".join(_string(key) + _value(value) for key, value in metadata.items())
    offset = 0
    for name, shape, block in tensors:
        entry = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], block.number, offset)
        header += _string(f"{name}.weight") + entry
        offset += _aligned(math.prod(shape) // block.columns * block.size)
    with path.open("wb") as file:
        file.write(header)
        file.truncate(_aligned(len(header)) + offset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, default=64)
    args = parser.parse_args()
    write_sparse(args.file, args.layers)


if __name__ == "__main__":
    main()
