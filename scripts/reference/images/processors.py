"""Small processors of each kind, and what they make of tasks."""

import base64
import hashlib
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.import_utils import is_torchvision_greater_or_equal

from reference.files import write_json
from reference.images.files import picture, saved
from reference.shapes import Json
from reference.tokenizer import write_tokenizer

_TILE_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_GRID_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_TEMPLATE = (
    "OPENING{% for message in messages %}{{ message.role }}:"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for block in message.content %}"
    "{{ 'IMAGE' if block.type == 'image' else block.text }}"
    "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}assistant:"
)
_IDEFICS = {"size": {"longest_edge": 150}, "max_image_size": {"longest_edge": 64}}
# transformers keeps the last `max_pixels` as its default, so these cannot leave their size out.
_QWEN3 = {"patch_size": 16, "size": {"shortest_edge": 4096, "longest_edge": 100_000}}
_PROCESSORS: dict[str, tuple[str, Json]] = {
    "lanczos": ("idefics3", _IDEFICS),
    "bicubic": ("idefics3", _IDEFICS | {"resample": 3, "image_mean": [0.3, 0.45, 0.6]}),
    "uncut": ("idefics3", _IDEFICS | {"resample": 2, "do_image_splitting": False}),
    "qwen2.5": ("qwen2_5_vl", {"min_pixels": 3136, "max_pixels": 40_000}),
    "qwen3": ("qwen3_vl", _QWEN3 | {"image_mean": 0.5, "image_std": 0.5}),
    "qwen3.5": ("qwen3_5", _QWEN3 | {"do_normalize": False}),
}
_SECTIONS = {"qwen2_5_vl": [16, 24, 24], "qwen3_vl": [24, 20, 20], "qwen3_5": [11, 11, 10]}
# Widths and heights of each task's images.
_SIZES = [[(1, 1)], [(150, 150)], [(70, 98), (333, 41)], [(5, 700), (224, 224), (431, 302)]]
# From torchvision 0.27.0, the stock worker's. Earlier ones have no Lanczos filter.
_LANCZOS_DIGESTS = [
    "3810c00da7b71cce0f1e62b43db2a16bc9896d519369980f0bd2cf57554dcde3",
    "b7102fe7c1a70d5a770723fc912436e0010020d568cb59fc3671452088bd58ab",
    "32999c30d93ded6ab29c181ad5e5799912ab3682c9d9866139c7f5be35c916af",
    "b48e8f7db340ef26d2c8ff5dada216a652f04e80e752600dc02a757411992855",
]


def _write(folder: Path, family: str, settings: Json) -> tuple[Any, Any]:
    """Saves the files as the first models had them for Idefics3, and as they are now for Qwen."""
    has_tiles = family == "idefics3"
    write_tokenizer(folder, 300, adds_start_token=True)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = _TILE_TOKENS if has_tiles else _GRID_TOKENS
    tokenizer.add_special_tokens({"extra_special_tokens": tokens})
    tokenizer.save_pretrained(folder)
    config: Any = transformers.AutoConfig.for_model(family)
    config.image_token_id = tokenizer.convert_tokens_to_ids(tokens[0])
    if has_tiles:
        config.vision_config.image_size, config.vision_config.patch_size = 64, 16
        template = _TEMPLATE.replace("OPENING", "<|start|>").replace("IMAGE", "<image>")
        write_json(folder / "chat_template.json", {"chat_template": template})
        write_json(folder / "preprocessor_config.json", settings)
        write_json(folder / "processor_config.json", {"image_seq_len": 4})
    else:
        config.vision_config.out_hidden_size = config.text_config.hidden_size
        config.text_config.rope_parameters["mrope_section"] = _SECTIONS[family]
        image = "<|vision_start|><|image_pad|><|vision_end|>"
        template = _TEMPLATE.replace("OPENING", "").replace("IMAGE", image)
        (folder / "chat_template.jinja").write_text(template)
        write_json(folder / "processor_config.json", {"image_processor": settings})
        write_json(folder / "video_preprocessor_config.json", {})
    config.save_pretrained(folder)
    loader: Any = transformers.AutoProcessor
    # Before torchvision 0.27, Idefics3 would default to Pillow's resizing.
    options = {"backend": "torchvision"} if has_tiles else {}
    return loader.from_pretrained(folder, **options), config


def _pixels(encoded: Any, processor: Any) -> list[torch.Tensor]:
    """Each picture as `[height, width, 3]`."""
    if "image_grid_thw" not in encoded:
        return list(encoded.pixel_values[0].permute(0, 2, 3, 1))
    patch, grids = processor.image_processor.patch_size, encoded.image_grid_thw
    pictures = []
    for patches, (_, rows, columns) in zip(
        encoded.pixel_values.split(grids.prod(1).tolist()), grids.tolist(), strict=True
    ):
        cells = patches.view(rows // 2, columns // 2, 2, 2, 3, 2, patch, patch)[..., 0, :, :]
        pictures.append(cells.permute(0, 2, 5, 1, 3, 6, 4).reshape(rows * patch, -1, 3))
    return pictures


def _positions(encoded: Any, config: Any) -> Json | None:
    if "image_grid_thw" not in encoded:
        return None
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)  # type: ignore[no-untyped-call]
    positions, shift = model.get_rope_index(**encoded)
    return {"prompt": positions[:, 0].T.tolist(), "next": positions.shape[-1] + shift.item()}


def _messages(sizes: list[tuple[int, int]]) -> list[Json]:
    files = [base64.b64encode(saved(picture(*size), "PNG")).decode() for size in sizes]
    first, *others = ({"type": "image", "base64": file} for file in files)
    blocks = [first, {"type": "text", "text": "\nWhat is this?"}, *others]
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": blocks}]


def cases(models: Path) -> list[Json]:
    made = []
    for name, (family, settings) in _PROCESSORS.items():
        processor, config = _write(models / name, family, settings)
        for index, sizes in enumerate(_SIZES):
            encoded = processor.apply_chat_template(
                _messages(sizes),
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
            pictures = _pixels(encoded, processor)
            digest = hashlib.sha256(b"".join(it.numpy().tobytes() for it in pictures)).hexdigest()
            if name == "lanczos" and not is_torchvision_greater_or_equal("0.27"):
                digest = _LANCZOS_DIGESTS[index]
            expected = {
                "tokens": encoded.input_ids[0].tolist(),
                "sizes": [list(it.shape[:2]) for it in pictures],
                "pixels": digest,
                "positions": _positions(encoded, config),
            }
            made.append({"task": {"model": name, "messages": _messages(sizes)}, "made": expected})
    return made
