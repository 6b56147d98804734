"""Converted vocabularies, with the tokens that their originals give some texts."""

import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unicodedata import is_normalized

import numpy as np
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from reference.files import write_json
from reference.gguf.llama_cpp import LlamaCpp
from reference.gguf.shapes import families
from reference.shapes import Json

# llama.cpp's sources have these, each with texts and the original tokenizer's tokens for them.
_RECORDED = ["gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35"]
_SEPARATOR = "\n__ggml_vocab_test__\n"
_CONVERTED = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
_TEXTS = [
    "The tide tables for the northern harbour list two floods a day, an hour later each day.",
    "Then there's the other river, where 1234 of these tables were tested in the winter.",
    "  Two spaces,   three,\n\n\nand a\ttab: thé thèse 🙂 ",
    " the",
    "",
]


def _texts(file: Path) -> list[str]:
    return file.read_bytes().decode().split(_SEPARATOR)[:-1]


def _with_weights(tools: LlamaCpp, vocabulary: Path, file: Path) -> None:
    """The smallest model that can have the vocabulary. Its architecture's name is kept."""
    gguf, fields = tools.gguf, tools.gguf.GGUFReader(vocabulary).fields
    is_phi = fields["general.architecture"].contents() == "phi3"
    writer = gguf.GGUFWriter(file, "phi3" if is_phi else "llama")
    for key, value in fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, value.contents(), *value.types)
    sizes = {"block_count": 1, "context_length": 4096, "attention.head_count": 1}
    for key, size in (sizes | {"embedding_length": 2, "feed_forward_length": 2}).items():
        writer.add_uint32(f"{writer.arch}.{key}", size)
    shapes = {"token_embd": [len(fields["tokenizer.ggml.tokens"].data), 2], "output_norm": [2]}
    layer = {"attn_norm": [2], "attn_qkv": [6, 2], "attn_output": [2, 2], "ffn_norm": [2]}
    layer |= {"ffn_up": [4, 2]} if is_phi else {"ffn_up": [2, 2], "ffn_gate": [2, 2]}
    shapes |= {f"blk.0.{name}": shape for name, shape in (layer | {"ffn_down": [2, 2]}).items()}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def real(tools: LlamaCpp, folder: Path) -> Iterator[Json]:
    for name in _RECORDED:
        source, file = tools.source / f"models/ggml-vocab-{name}.gguf", folder / f"{name}.gguf"
        _with_weights(tools, source, file)
        texts, lines = _texts(Path(f"{source}.inp")), Path(f"{source}.out").read_text().splitlines()
        ids = [[int(token) for token in line.split()] for line in lines]
        # Qwen's own tokenizers compose accents first, as ours do. llama.cpp's does not.
        pairs = [it for it in zip(texts, ids, strict=True) if is_normalized("NFC", it[0])]
        yield {"file": file.name, "texts": pairs}

    texts += [path.read_text() for path in sorted((tools.source / "docs").glob("*.md"))]
    for name in _CONVERTED:
        original = Path(snapshot_download(name, allow_patterns=["*.json", "merges.txt"]))
        source, file = folder / "vocabulary.gguf", folder / f"{name.split('/')[1]}.gguf"
        tools.convert(original, source, "F32", "--vocab-only")
        _with_weights(tools, source, file)
        source.unlink()
        tokenizer: Any = AutoTokenizer.from_pretrained(original)
        own = [*texts, " a\n".join(tokenizer.get_added_vocab())]
        # transformers would replace the file's pre-tokenizer with its class's.
        library = importlib.import_module("tokenizers")
        saved = library.Tokenizer.from_file(str(original / "tokenizer.json"))
        encoded = [[text, saved.encode(text, add_special_tokens=False).ids] for text in own]
        yield {"file": file.name, "texts": encoded, "template": tokenizer.chat_template}


def _train_byte_level(folder: Path) -> Callable[[str], list[int]]:
    trained = importlib.import_module("tokenizers").ByteLevelBPETokenizer()
    trained.train_from_iterator(_TEXTS, 330, 1, show_progress=False, special_tokens=["<|end|>"])
    trained.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    return lambda text: list(trained.encode(text).ids)


def _train_sentencepiece(folder: Path, is_gemma: bool) -> Callable[[str], list[int]]:
    """Gemma's puts no space before a text, and has whole tokens for runs of whitespace."""
    package: Any = importlib.import_module("sentencepiece")
    whole = ["\n", "\n\n", "▁▁", "▁▁▁"] if is_gemma else []
    package.SentencePieceTrainer.train(
        sentence_iterator=iter(_TEXTS[:2]),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=not is_gemma,
        user_defined_symbols=whole,
        minloglevel=2,
    )
    trained = package.SentencePieceProcessor(str(folder / "tokenizer.model"))
    added = {trained.piece_to_id(text): {"content": text} for text in whole}
    write_json(folder / "tokenizer_config.json", {"added_tokens_decoder": added})
    return lambda text: list(trained.encode(text))


def trained(tools: LlamaCpp, folder: Path) -> Iterator[Json]:
    """A small vocabulary of each kind, with the tokens that the library that made it gives."""
    for name, family, train in [
        ("byte-level", "llama", _train_byte_level),
        ("sentencepiece", "llama", lambda folder: _train_sentencepiece(folder, False)),
        ("gemma", "gemma3", lambda folder: _train_sentencepiece(folder, True)),
    ]:
        with TemporaryDirectory() as scratch:
            original, file = Path(scratch), folder / f"vocabulary-{name}.gguf"
            encode, config = train(original), families(32, 1)[family].config
            write_json(original / "config.json", config | {"vocab_size": 330})
            tools.convert_tiny(original, original / "only.gguf", "F32", "--vocab-only")
            _with_weights(tools, original / "only.gguf", file)
        yield {"file": file.name, "texts": [[text, encode(text)] for text in _TEXTS]}
