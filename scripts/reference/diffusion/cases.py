"""The tiny pipelines, and the tasks that are generated on them."""

from pathlib import Path

import torch

from reference.diffusion import pipelines
from reference.diffusion.shapes import TINY, Config

_WEIGHTED = 'a red++ cat, (on the (old)0.6 boat)1.3 in fog- "oil" (sky:1.2) 35-mm!'
_LONG = "a red cat on the old boat, (a dog in the fog)0.7 in oil. " * 6 + "(blurry sky)+"
_EULER = {"method": "EulerAncestralDiscreteScheduler"}
_TURBO = {**_EULER, "args": {"timestep_spacing": "trailing"}}
_LCM = {"method": "LCMScheduler"}


def _dpm(**args: object) -> Config:
    return {"method": "DPMSolverMultistepScheduler", "args": args}


def write_models(models: Path) -> None:
    for name, shape in TINY.items():
        # Other weights than the plain files', so that it shows which were read.
        pipelines.write_pipeline(models / name, shape, seed=2, variant="fp16")
        pipeline = pipelines.write_pipeline(models / name, shape, seed=1)
        pipelines.name_as_published(models / name / "text_encoder")
        pipelines.write_lora(models / f"{name}-peft", pipeline, is_kohya=False)
        pipelines.write_lora(models / f"{name}-kohya", pipeline, is_kohya=True)
    pipelines.write_pipeline(models / "sd15-flagging", TINY["sd15"], seed=1, flags=True)
    torch.manual_seed(3)
    pipelines.unet(TINY["sd15"]).save_pretrained(models / "unet")
    vae = pipelines.vae(TINY["sd15"])
    vae.save_pretrained(models / "vae")
    vae.decoder.conv_out.bias.data[1] = torch.nan
    vae.save_pretrained(models / "vae-nan")


def tasks(models: Path) -> dict[str, Config]:
    """Those of one pipeline follow each other, so that a launch loads each once."""
    made: dict[str, Config] = {}

    def add(model: str, name: str, config: Config | None = None, **fields: object) -> None:
        usual = {"image_width": 64, "image_height": 64, "steps": 3, "num_images": 1, "cfg": 5}
        made[f"{model}-{name}"] = {
            "base_model": {"name": str(models / model)},
            "prompt": "a red cat on the boat",
            "task_config": {**usual, "seed": 42 + len(made), **(config or {})},
            **fields,
        }

    for model in TINY:
        add(model, "plain")
        add(model, "several", {"num_images": 4, "steps": 2}, scheduler=_EULER)
        add(model, "lcm", {"num_images": 2, "cfg": 1.5}, scheduler=_LCM)
        add(model, "turbo", {"steps": 1, "cfg": 0}, scheduler=_TURBO, negative_prompt=_LONG)
        add(model, "weighted", {"image_width": 72, "image_height": 40}, prompt=_WEIGHTED)
        add(model, "long", {"steps": 2}, prompt=_LONG, negative_prompt="blurry--, dog")
        if model == "sd15":
            sde = _dpm(algorithm_type="sde-dpmsolver++", use_karras_sigmas=True)
            add(model, "sde", {"num_images": 2}, scheduler=sde)
            third = _dpm(solver_order=3, thresholding=True, sample_max_value=4.0)
            add(model, "third-order", {"steps": 5}, scheduler=third)
            add(model, "custom", unet=str(models / "unet"), vae=str(models / "vae"))
        for keys in ("peft", "kohya"):
            lora = {"model": str(models / f"{model}-{keys}"), "weight": 60}
            add(model, keys, {"steps": 2}, lora={**lora, "weight_file_name": pipelines.LORA_FILE})
        add(
            model, "fp16", {"steps": 2}, base_model={"name": str(models / model), "variant": "fp16"}
        )
    add("sd15-flagging", "checked", {"steps": 1})
    add("sd15-flagging", "unchecked", {"steps": 1, "safety_checker": False})
    return made
