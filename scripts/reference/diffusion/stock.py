"""Generates a task with the calls that the stock worker makes."""

from dataclasses import dataclass
from typing import Any

import torch

from reference.diffusion.libraries import compel, diffusers
from reference.diffusion.shapes import Config


@dataclass(frozen=True)
class GeneratedImage:
    image: Any
    latents: torch.Tensor


def load(task: Config, device: str = "cpu", dtype: torch.dtype | None = None) -> Any:
    """`dtype` outranks the task's variant, which no task can ask for."""
    variant = task["base_model"].get("variant")
    options = {"variant": variant, "torch_dtype": dtype or (torch.float16 if variant else None)}
    if not task["task_config"].get("safety_checker", True):
        options["safety_checker"] = None
    if "unet" in task:
        options["unet"] = diffusers.UNet2DConditionModel.from_pretrained(task["unet"])
    name = task["base_model"]["name"]
    pipeline = diffusers.DiffusionPipeline.from_pretrained(name, **options)
    pipeline.scheduler = scheduler(pipeline.scheduler, task.get("scheduler", {}))
    if "vae" in task:
        pipeline.vae = diffusers.AutoencoderKL.from_pretrained(task["vae"])
    if lora := task.get("lora"):
        file, scale = lora["weight_file_name"], lora.get("weight", 100) / 100
        _accept_published_keys(pipeline)
        pipeline.load_lora_weights(lora["model"], weight_name=file, lora_scale=scale)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(device)


def _accept_published_keys(pipeline: Any) -> None:
    """transformers dropped `text_model` from this encoder's names, and diffusers fails on it."""
    read = pipeline.lora_state_dict

    def renamed(keys: Config | None) -> Config | None:
        old, new = "text_encoder.text_model.", "text_encoder."
        return keys and {key.replace(old, new): value for key, value in keys.items()}

    pipeline.lora_state_dict = lambda *args, **options: map(renamed, read(*args, **options))


def scheduler(models_own: Any, asked: Config) -> Any:
    kind = getattr(diffusers, asked.get("method", "DPMSolverMultistepScheduler"))
    return kind.from_config(models_own.config, **asked.get("args", {}))


def embeddings(pipeline: Any, prompt: str, negative: str) -> dict[str, torch.Tensor]:
    if hasattr(pipeline, "tokenizer_2"):
        both = compel.CompelForSDXL(pipeline)(prompt, negative_prompt=negative)
        return {
            "prompt_embeds": both.embeds,
            "negative_prompt_embeds": both.negative_embeds,
            "pooled_prompt_embeds": both.pooled_embeds,
            "negative_pooled_prompt_embeds": both.negative_pooled_embeds,
        }
    encode = compel.Compel(pipeline.tokenizer, pipeline.text_encoder, truncate_long_prompts=False)
    wanted, unwanted = encode([prompt, negative]).chunk(2)
    return {"prompt_embeds": wanted, "negative_prompt_embeds": unwanted}


def generate(
    pipeline: Any, task: Config, noise: torch.Tensor | None = None
) -> list[GeneratedImage]:
    config = task["task_config"]
    latest: Config = {}

    def keep(_pipeline: object, _step: int, _timestep: object, tensors: Config) -> Config:
        latest.update(tensors)
        return {}

    arguments = {
        **embeddings(pipeline, task["prompt"], task.get("negative_prompt", "")),
        "width": config["image_width"],
        "height": config["image_height"],
        "num_inference_steps": config["steps"],
        "guidance_scale": config["cfg"],
        "generator": torch.Generator("cpu").manual_seed(config["seed"]),
        "latents": noise,
        "callback_on_step_end": keep,
    }
    return [
        GeneratedImage(pipeline(**arguments).images[0], latest["latents"].float().cpu())
        for _ in range(config["num_images"])
    ]
