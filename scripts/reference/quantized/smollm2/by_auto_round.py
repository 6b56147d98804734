"""AutoRound, which also exports GPTQ."""

from pathlib import Path
from typing import Any

from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

from reference.files import read_json
from reference.quantized.smollm2.common import Oracle, Tensors, values_of_gptq

_GROUP_SIZE = 64


def write(source: Path, folder: Path, export: str, bits: int, sym: bool) -> Oracle:
    # With these two, it needs no data set.
    plainly = {"iters": 0, "disable_opt_rtn": True}
    rounder = AutoRound(str(source), bits=bits, group_size=_GROUP_SIZE, sym=sym, **plainly)
    rounder.quantize_and_save(str(folder / "saved"), format=export)
    (config,) = folder.rglob("config.json")
    for path in config.parent.iterdir():
        path.rename(folder / path.name)
    settings = read_json(folder / "config.json")["quantization_config"]
    packing = settings.get("packing_format", settings["quant_method"])
    print(f"the packing is {packing}")

    def oracle(tensors: Tensors) -> Any:
        codes, scales = tensors["qweight"], tensors["scales"].float()
        if "awq" in packing:
            return dequantize_gemm(codes, tensors["qzeros"], scales, bits, _GROUP_SIZE).T
        is_version_1 = packing.endswith("gptq")
        sizes = (len(codes) * 32 // bits, codes.shape[1])
        layer = (qlinear_torch_zp if is_version_1 else qlinear_torch).QuantLinear(
            bits, _GROUP_SIZE, *sizes, bias=False
        )
        # Its groups are in order, and its own use of `g_idx` fails on a wide matrix.
        return values_of_gptq(layer, {key: it for key, it in tensors.items() if key != "g_idx"})

    return oracle
