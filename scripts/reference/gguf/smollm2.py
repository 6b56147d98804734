"""SmolLM2's real weights in every type."""

import importlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from reference.gguf.llama_cpp import QUANTIZED_TYPES, TYPES_OF_256, LlamaCpp, tensor_digest
from reference.gguf.oracle import first_logits, load_model
from reference.shapes import Json

_PROMPT = "What is the capital of France? Name 2 of its rivers, too: «Seine» costs €12.50 🙂"


def _download(size: str) -> Path:
    files = ["*.json", "merges.txt", "model.safetensors"]
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    return Path(snapshot_download(name, allow_patterns=files, ignore_patterns=["onnx/*"]))


def _case(tools: LlamaCpp, original: Path, files: list[Path], kinds: list[str]) -> Json:
    """transformers runs with the files' values. Each of `kinds` must be the type of many."""
    model, digests, counts = load_model(original), [], Counter[str]()
    config, gguf = model.config, tools.gguf
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    weights = {names.get_name(name, [".weight"]): it for name, it in model.named_parameters()}
    permute = importlib.import_module("conversion.llama").LlamaModel.permute
    for file, tensor, values in tools.tensors(files):
        rows = torch.arange(len(values))
        if tensor.name.endswith(("attn_q.weight", "attn_k.weight")):
            rows = permute(rows, len(rows) // config.head_dim, None)
        weights.pop(tensor.name).data[rows] = torch.tensor(values)
        digests.append(tensor_digest(file, tensor, values))
        counts[tensor.tensor_type.name] += 1
    assert not weights and all(counts[kind] >= 14 for kind in kinds), counts
    print(f"{files[0].name}: {dict(counts)}", flush=True)
    return {"file": files[0].name, **first_logits(model, original, _PROMPT), "tensors": digests}


def small(tools: LlamaCpp, folder: Path) -> Iterator[Json]:
    """135M, with a file for each type. Only its `ffn_down` is deep enough for blocks of 256."""
    original, floats = _download("135M"), folder / "SmolLM2-135M-BF16.gguf"
    for kind in ["BF16", "F16", "F32", *QUANTIZED_TYPES]:
        file = folder / f"SmolLM2-135M-{kind}.gguf"
        if kind in TYPES_OF_256:
            tools.quantize(floats, file, "Q8_0", "--tensor-type", f"ffn_down={kind}")
        elif kind in QUANTIZED_TYPES:
            tools.quantize(floats, file, kind, "--pure")
        else:
            tools.convert(original, file, kind)
        yield _case(tools, original, [file], [kind])


def large(tools: LlamaCpp, folder: Path) -> Iterator[Json]:
    """1.7B in three parts, with two whole layers of each type."""
    original, options = _download("1.7B"), []
    floats, file = folder / "floats.gguf", folder / "SmolLM2-1.7B-every-type.gguf"
    for layer, kind in enumerate(QUANTIZED_TYPES * 2):
        options += ["--tensor-type", rf"blk\.{layer}\.={kind}"]
    tools.convert(original, floats, "BF16")
    tools.quantize(floats, file, "Q4_K_M", *options)
    floats.unlink()
    yield _case(tools, original, tools.split(file, 100), QUANTIZED_TYPES)
