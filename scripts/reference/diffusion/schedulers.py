"""Random scheduler settings, and where diffusers' steps take a few numbers under them."""

import random
from pathlib import Path
from typing import Any

import torch

from reference.diffusion import stock
from reference.diffusion.libraries import diffusers
from reference.diffusion.shapes import Config
from reference.files import read_json

_SHAPE = (1, 4, 1, 2)
_MOST_STEPS = 100

_COMMON: dict[str, list[object]] = {
    "num_train_timesteps": [500, 1200],
    "beta_start": [0.0001, 0.002],
    "beta_end": [0.008, 0.02],
    "beta_schedule": ["linear", "squaredcos_cap_v2"],
    "prediction_type": ["v_prediction", "sample"],
    "timestep_spacing": ["linspace", "leading", "trailing"],
    "steps_offset": [0, 3],
    "rescale_betas_zero_snr": [True],
}
_THRESHOLD: dict[str, list[object]] = {
    "thresholding": [True],
    "dynamic_thresholding_ratio": [0.6],
    "sample_max_value": [3.0],
}
_ARGUMENTS: dict[str, dict[str, list[object]]] = {
    "EulerAncestralDiscreteScheduler": _COMMON,
    "LCMScheduler": {
        **_COMMON,
        **_THRESHOLD,
        "original_inference_steps": [30, 100],
        "clip_samples": [1],
        "clip_samples_range": [0.5],
        "set_alpha_to_one": [False],
        "timestep_scaling": [0.001],
    },
    "DPMSolverMultistepScheduler": {
        **_COMMON,
        **_THRESHOLD,
        "lower_order_final": [False],
        "euler_at_final": [True],
        "use_karras_sigmas": [True],
        "use_lu_lambdas": [True],
        "lambda_min_clipped": [-2.0],
        "variance_type": ["fixed_small"],
    },
}
_SOLVERS: dict[str, list[object]] = {
    "solver_order": [1, 2, 3],
    "solver_type": ["midpoint", "heun"],
    "algorithm_type": ["dpmsolver++", "sde-dpmsolver++", "dpmsolver", "sde-dpmsolver"],
    "final_sigmas_type": ["zero", "sigma_min", "sigma_min"],
}


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _walk(scheduler: Any, steps: int) -> Config:
    """The tests have the same stand-in for the UNet in Rust."""
    generator = _generator()
    scheduler.set_timesteps(steps)
    latents = torch.randn(_SHAPE, generator=generator) * scheduler.init_noise_sigma
    for timestep in scheduler.timesteps:
        output = scheduler.scale_model_input(latents, timestep).tanh() / 2 + timestep / 4000
        latents = scheduler.step(output, timestep, latents, generator=generator).prev_sample
    if not latents.isfinite().all():
        raise ArithmeticError("the latents are not finite")
    return {"timesteps": scheduler.timesteps.tolist(), "latents": latents.flatten().tolist()}


def cases(models: Path, count: int) -> Config:
    chance = random.Random(0)
    made = []
    for _ in range(count):
        model = chance.choice(["sd15", "sdxl"])
        method = chance.choices(list(_ARGUMENTS), [1, 1, 4])[0]
        choices = {
            key: values for key, values in _ARGUMENTS[method].items() if chance.random() < 0.2
        }
        if method.startswith("DPM"):
            choices |= {key: values for key, values in _SOLVERS.items() if chance.random() < 0.8}
        args = {key: chance.choice(values) for key, values in choices.items()}
        steps = chance.choice([1, 2, 3, 4, 6, 8, 14, 15, 40, 61, chance.randint(1, _MOST_STEPS)])
        case: Config = {"model": model, "method": method, "args": args, "steps": steps}
        config = read_json(models / model / "scheduler" / "scheduler_config.json")
        models_own = getattr(diffusers, config["_class_name"]).from_config(config)
        try:
            case |= _walk(stock.scheduler(models_own, case), steps)
        except Exception as error:
            case["error"] = repr(error)
        made.append(case)
    generator = _generator()
    draws = [torch.randn(_SHAPE, generator=generator) for _ in range(_MOST_STEPS + 2)]
    return {"noise": [draw.flatten().tolist() for draw in draws], "cases": made}
