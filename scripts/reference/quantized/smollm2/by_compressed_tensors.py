"""compressed-tensors."""

from pathlib import Path
from typing import Any

import torch
from compressed_tensors import compressors, quantization
from compressed_tensors.quantization import utils

from reference.quantized.smollm2.common import Oracle, Tensors, load_model, write_by_module
from reference.shapes import Json


def _scales(weight: torch.Tensor, args: Any) -> Tensors:
    """What LLM Compressor's simplest observer finds."""
    rows, columns = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "block": args.block_structure,
    }.get(args.strategy, (1, args.group_size))
    padding = (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows)
    blocks = torch.unflatten(torch.nn.functional.pad(weight, padding), 1, (-1, columns))
    blocks = torch.unflatten(blocks, 0, (-1, rows))
    found = {}
    if args.strategy == "tensor_group":
        found["weight_global_scale"] = utils.generate_gparam(weight.min(), weight.max())
    lowest, highest = blocks.amin((1, 3)), blocks.amax((1, 3))
    scale, zero = utils.calculate_qparams(lowest, highest, args, found.get("weight_global_scale"))
    return found | {"weight_scale": scale, "weight_zero_point": zero}


@torch.no_grad()
def write(source: Path, folder: Path, preset: str, **changes: object) -> Oracle:
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = scheme.weights.model_copy(update=changes)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    model = load_model(source)
    quantization.apply_quantization_config(model, config)
    for module in filter(utils.is_module_quantized, model.modules()):
        for name, value in _scales(module.weight, args).items():
            if (parameter := getattr(module, name, None)) is not None:
                parameter.copy_(value.view(parameter.shape))
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    reader = compressors.BaseCompressor.get_value_from_registry(
        compressor.quantization_config.format
    )

    def oracle(tensors: Tensors) -> Any:
        scale = tensors["weight_scale"].float()
        if args.strategy != "tensor_group":
            return reader.decompress(tensors | {"weight_scale": scale}, scheme)["weight"]
        # `decompress` would round these to bfloat16.
        packed, global_scale = tensors["weight_packed"], tensors["weight_global_scale"]
        unpack = compressors.nvfp4.helpers.unpack_fp4_from_uint8
        codes = unpack(packed, len(packed), 2 * packed.shape[1], torch.float32)
        return quantization.dequantize(codes, scale, args=args, global_scale=global_scale)

    return oracle


def write_with_group_indices(source: Path, folder: Path) -> Oracle:
    """It needs an older release. The columns' norms stand in for their activations."""
    args = quantization.QuantizationArgs(
        num_bits=4, group_size=64, symmetric=False, actorder="group"
    )
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=args)
    settings: Json = quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, ignore=["lm_head"], format="pack-quantized"
    ).model_dump(mode="json")
    packer = compressors.PackedQuantizationCompressor()

    def encode(weight: torch.Tensor) -> Tensors:
        order = weight.float().norm(dim=0).argsort(descending=True)
        groups = (order.argsort() // args.group_size).int()
        found = _scales(weight[:, order], args)
        scale, zero = found["weight_scale"], found["weight_zero_point"]
        packed: Tensors = packer.compress_weight(weight, scale, args, zero, groups)
        return packed | {"weight_scale": scale, "weight_g_idx": groups}

    write_by_module(source, folder, settings, encode)
    return lambda it: packer.decompress_weight(
        it | {"weight_scale": it["weight_scale"].float()}, args
    )
