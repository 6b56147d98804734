"""Writes random pipelines and LoRAs."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from reference.diffusion import vocabulary
from reference.diffusion.libraries import diffusers, transformers
from reference.diffusion.shapes import Config, Shape
from reference.files import write_json

LORA_FILE = "pytorch_lora_weights.safetensors"
_RANK = 4
_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


def _roughened(network: Any) -> Any:
    """Norms start as ones and many biases as zeros, which would hide their being left out."""
    for parameter in network.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return network.eval()


def unet(shape: Shape) -> Any:
    return _roughened(diffusers.UNet2DConditionModel(**shape.unet))


def vae(shape: Shape) -> Any:
    return _roughened(diffusers.AutoencoderKL(**shape.vae))


def _encoder(config: Config, projects: bool) -> Any:
    # The published encoders name these ids, which are not their tokenizers'.
    ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    kind = transformers.CLIPTextModelWithProjection if projects else transformers.CLIPTextModel
    return _roughened(
        kind(transformers.CLIPTextConfig(vocab_size=vocabulary.SIZE, **ids, **config))
    )


def _checker(config: Config | None, flags: bool) -> dict[str, Any]:
    if config is None:
        return {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    clip = transformers.CLIPConfig(vision_config=config, projection_dim=config["projection_dim"])
    checker = _roughened(diffusers.pipelines.stable_diffusion.StableDiffusionSafetyChecker(clip))
    checker.concept_embeds.data.normal_()
    checker.special_care_embeds.data.normal_()
    # These are thresholds on cosines.
    checker.special_care_embeds_weights.data.fill_(0.95)
    checker.concept_embeds_weights.data.fill_(0.95)
    if flags:
        checker.concept_embeds_weights.data[5] = -0.95
    side = config["image_size"]
    extractor = transformers.CLIPImageProcessor(size={"shortest_edge": side}, crop_size=side)
    return {"safety_checker": checker, "feature_extractor": extractor}


def write_pipeline(
    folder: Path, shape: Shape, seed: int, variant: str | None = None, flags: bool = False
) -> Any:
    torch.manual_seed(seed)
    parts = {"unet": unet(shape), "vae": vae(shape)}
    pads = {"": vocabulary.END, "_2": "!"} if shape.is_xl else {"": vocabulary.END}
    for (suffix, pad), config in zip(pads.items(), shape.encoders, strict=True):
        parts[f"text_encoder{suffix}"] = _encoder(config, projects=bool(suffix))
        vocabulary.write_tokenizer(folder / f"tokenizer{suffix}", pad)
        tokenizer = transformers.CLIPTokenizer.from_pretrained(folder / f"tokenizer{suffix}")
        # The files stay as they are published, not as transformers would write them today.
        tokenizer.save_pretrained = lambda *_, **__: None
        parts[f"tokenizer{suffix}"] = tokenizer

    scheduler: Config = {**_BETAS, "steps_offset": 1}
    if shape.is_xl:
        scheduler["timestep_spacing"] = "leading"
        parts["scheduler"] = diffusers.EulerDiscreteScheduler(**scheduler)
        pipeline = diffusers.StableDiffusionXLPipeline(**parts)
    else:
        scheduler["skip_prk_steps"] = True
        parts["scheduler"] = diffusers.PNDMScheduler(**scheduler)
        pipeline = diffusers.StableDiffusionPipeline(**parts, **_checker(shape.checker, flags))
    if variant == "fp16":
        pipeline.to(torch.float16)
    pipeline.save_pretrained(folder, variant=variant)
    # Published files leave most keys out, and those take the defaults of the task's scheduler.
    scheduler["_class_name"] = type(parts["scheduler"]).__name__
    write_json(folder / "scheduler" / "scheduler_config.json", scheduler)
    return pipeline


def name_as_published(encoder: Path) -> None:
    """transformers no longer writes the prefix that the published text encoders have."""
    path = encoder / "model.safetensors"
    tensors = {f"text_model.{name}": tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})


def write_lora(folder: Path, pipeline: Any, is_kohya: bool) -> None:
    """Adapts attention and feed-forward layers; kohya's has alphas and convolutions too."""
    torch.manual_seed(7)
    names: tuple[str, ...] = ("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2")
    names += ("q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2")
    networks = {"unet": "unet", "text_encoder": "te"}
    if hasattr(pipeline, "text_encoder_2"):
        networks |= {"text_encoder": "te1", "text_encoder_2": "te2"}
    if is_kohya:
        names += ("proj_in", "proj_out", "conv1", "conv2")
    tensors: dict[str, torch.Tensor] = {}
    for network, short in networks.items():
        for name, layer in getattr(pipeline, network).named_modules():
            if not name.endswith(names):
                continue
            outputs, *inputs = layer.weight.shape
            down = torch.randn(_RANK, *inputs) / layer.weight[0].numel() ** 0.5
            up = 0.2 * torch.randn(outputs, _RANK, *[1] * (len(inputs) - 1))
            if network != "unet" and not name.startswith("text_model."):
                name = f"text_model.{name}"
            if is_kohya:
                key = f"lora_{short}_{name.replace('.', '_')}"
                tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
                tensors[f"{key}.alpha"] = torch.tensor(_RANK / 2)
            else:
                key = f"{network}.{name}"
                tensors |= {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / LORA_FILE)
