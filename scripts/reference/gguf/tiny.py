"""Tiny random models of every family, converted and quantised by llama.cpp."""

import shutil
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file

from reference.checkpoint import write_model
from reference.files import read_json, write_json
from reference.gguf.llama_cpp import LlamaCpp, tensor_digest
from reference.gguf.oracle import first_logits, load_model
from reference.gguf.shapes import Conversion, every_type, families, recent_families
from reference.modern.folder import separate_experts
from reference.recent.folder import write_recent_model
from reference.shapes import Json, Shape
from reference.tasks import text_of
from reference.vision import folder as vision
from reference.vision.models import MODELS

# Past every sliding window, and past LongRoPE's original length.
_PROMPT = text_of(70)
_WEIGHTS = "model.safetensors"


def _write_original(folder: Path, name: str, conversion: Conversion) -> list[str]:
    """Returns the converter's options."""
    if conversion.base:
        write_recent_model(folder, conversion.base, conversion.config)
    else:
        write_model(folder, Shape(conversion.config))
        separate_experts(folder, name)
    # With any other class, the converter looks for a SentencePiece model of Phi's.
    _edit_tokenizer(folder, {"tokenizer_class": "GPT2Tokenizer"} if "phi3" in name else {})
    if name == "qwen3-5":
        _add_draft_layer(folder / _WEIGHTS)
    return conversion.options + (["--no-mtp"] if name.startswith("qwen3-5-") else [])


def _edit_tokenizer(folder: Path, changes: Json) -> None:
    """Some families' tokenizer classes would add an unknown token past the embedding's end."""
    settings = folder / "tokenizer_config.json"
    write_json(settings, read_json(settings) | {"unk_token": "<|pad|>"} | changes)


def _add_draft_layer(path: Path) -> None:
    """Qwen3.5 is published with a layer that predicts a further token, which is converted too."""
    tensors, last = load_file(path), "model.layers.1."
    names = [name for name in tensors if name.startswith(last)]
    draft = {name.replace(last, "mtp.layers.0."): tensors[name].clone() for name in names}
    save_file(tensors | draft, path, metadata={"format": "pt"})


def _dequantized(tools: LlamaCpp, original: Path, files: list[Path], options: list[str]) -> Path:
    """A copy of the original whose matrices have the files' values.

    Conversion only moves a matrix's weights, so converting their numbers shows where each went.
    """
    copy = Path(shutil.copytree(original, original.with_name("dequantized"), dirs_exist_ok=True))
    tensors = {name: tensor.float() for name, tensor in load_file(copy / _WEIGHTS).items()}
    weights = torch.cat([tensor.flatten() for tensor in tensors.values()])
    assert len(weights) < 2**24, "float32 cannot number the weights"

    def save_as_matrices(values: torch.Tensor) -> None:
        parts = torch.split(values, [tensor.numel() for tensor in tensors.values()])
        stored = {
            name: part.view(tensor.shape).clone() if tensor.dim() > 1 else tensor
            for (name, tensor), part in zip(tensors.items(), parts, strict=True)
        }
        save_file(stored, copy / _WEIGHTS, metadata={"format": "pt"})

    save_as_matrices(torch.arange(len(weights), dtype=torch.float32))
    numbered = copy.with_suffix(".gguf")
    tools.convert_tiny(copy, numbered, "F32", *options)
    places = {tensor.name: torch.tensor(values) for _, tensor, values in tools.tensors([numbered])}
    for _, tensor, values in tools.tensors(files):
        if tensor.tensor_type.name != "F32":
            weights[places[tensor.name].long()] = torch.tensor(values)
    save_as_matrices(weights)
    return copy


def _case(tools: LlamaCpp, file: Path, name: str, conversion: Conversion, kind: str) -> Json:
    layout = tools.joined_inputs() if name == "qwen3-next-joined" else nullcontext()
    with TemporaryDirectory() as scratch, layout:
        original, floats, files = Path(scratch) / name, Path(scratch) / "floats.gguf", [file]
        options = _write_original(original, name, conversion)
        if kind in ("BF16", "F32"):
            tools.convert_tiny(original, file, kind, *options)
        else:
            tools.convert_tiny(original, floats, "F32", *options)
            tools.quantize(floats, file, kind, *conversion.quantize_options)
            original = _dequantized(tools, original, files, options)
        case = first_logits(load_model(original), original, _PROMPT)
    if conversion.quantize_options:
        files = tools.split(file, 12)
        case["tensors"] = [tensor_digest(*tensor) for tensor in tools.tensors(files)]
    elif kind == "MXFP4_MOE":
        experts = [it for it in tools.tensors(files) if it[1].tensor_type.name == "MXFP4"]
        case["tensors"] = [tensor_digest(*tensor) for tensor in experts]
    return {"file": files[0].name, **case}


def _cases(
    tools: LlamaCpp, folder: Path, all_: dict[str, Conversion], wanted: list[tuple[str, str]]
) -> Iterator[Json]:
    for name, kind in wanted:
        yield _case(tools, folder / f"{name}-{kind}.gguf", name, all_[name], kind)


def few_families(tools: LlamaCpp, folder: Path) -> Iterator[Json]:
    """A few small files, which between them have every type and every change of conversion."""
    wanted = [("every-type", "Q4_K_M"), ("gpt2", "Q8_0"), ("llama-llama3-rope", "BF16")]
    wanted += [(name, "Q4_K_S") for name in ["mixtral", "gemma3", "phi3-long", "qwen3-5-moe"]]
    wanted += [("qwen3-5", "Q4_0")]
    return _cases(tools, folder, families(32, 1) | {"every-type": every_type()}, wanted)


def few_recent_families(tools: LlamaCpp, folder: Path) -> Iterator[Json]:
    names = ["gemma4-moe", "qwen3-next", "qwen3-next-joined", "glm4-moe", "ministral3"]
    wanted = [("gpt-oss", "MXFP4_MOE"), *((name, "Q4_0") for name in names)]
    return _cases(tools, folder, recent_families(32), wanted)


def every_family(tools: LlamaCpp, folder: Path) -> Iterator[Json]:
    """Each family in its own dtype and in K types, and the decoder of each vision model."""
    all_ = families(256, 2) | recent_families(256)
    floats = {name: "F32" if conversion.base else "BF16" for name, conversion in all_.items()}
    wanted = [(name, kind) for name in all_ for kind in [floats[name], "Q4_K_M"]]
    yield from _cases(tools, folder, all_, wanted)
    for name, model in MODELS.items():
        with TemporaryDirectory() as scratch:
            original, file = Path(scratch), folder / f"vision-{name}-F32.gguf"
            vision.write_model(original, model)
            _edit_tokenizer(original, {})
            if model.config["model_type"] in ("idefics3", "smolvlm"):
                text = model.config["text_config"] | {"architectures": ["VLlama3ForCausalLM"]}
                write_json(original / "config.json", model.config | {"text_config": text})
            tools.convert_tiny(original, file, "F32", *(["--no-mtp"] if "3-5" in name else []))
            yield {"file": file.name, **first_logits(load_model(original), original, _PROMPT)}
