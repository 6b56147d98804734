"""One rank of the reference: runs tasks through transformers' own `generate`.

`reference.expected` starts these processes.
"""

import argparse
import contextlib
import copy
import hashlib
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from PIL.Image import Resampling
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoImageProcessor,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)

from reference.files import read_json, write_json
from reference.releases import Release, release_of
from reference.shapes import Json
from reference.stock import apply_stock_settings


def _has_images(task: Json) -> bool:
    contents = [message["content"] for message in task["messages"]]
    blocks = [block for content in contents if isinstance(content, list) for block in content]
    return any(block["type"] == "image" for block in blocks)


def _sharding(release: Release) -> Json:
    if not release.has_distributed_config:
        return {"tp_plan": "auto"}
    library: Any = transformers
    size = dist.get_world_size()
    return {"distributed_config": library.DistributedConfig(tp_size=size, tp_plan="auto")}


class Reference:
    """A loaded model, whole or as this rank's shard."""

    def __init__(
        self, model: str, dtype: str, release: Release, device: str, tensor_parallel: bool
    ) -> None:
        if transformers.__version__ != release.transformers:
            raise ImportError(f"{release} cannot be judged by {transformers.__version__}")
        self.key = (model, dtype, release)
        self.release = release
        self.tensor_parallel = tensor_parallel
        self.tokenizer: Any = AutoTokenizer.from_pretrained(model)
        sharding = _sharding(release) if tensor_parallel else {}
        sees = type(AutoConfig.from_pretrained(model)) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        loader: Any = AutoModelForImageTextToText if sees else AutoModelForCausalLM
        # Casting after the load would round the rotary frequencies too.
        self.model: Any = loader.from_pretrained(model, dtype=dtype, **sharding)
        if not tensor_parallel:
            self.model.to(device)
        if device == "cpu":
            # The alignment of weights mapped from a file moves float32 bits.
            for parameter in self.model.parameters():
                shard = getattr(parameter, "_local_tensor", parameter)
                shard.data = shard.data.clone()

    @cached_property
    def processor(self) -> Any:
        loaders: Any = AutoProcessor, AutoImageProcessor
        processor = loaders[0].from_pretrained(self.key[0])
        # The stock worker resizes through torchvision. Before 0.27 that has no Lanczos filter, and
        # transformers gives Idefics3 to Pillow even if it asks for another.
        if processor.image_processor.resample != Resampling.LANCZOS:
            resizer = loaders[1].from_pretrained(self.key[0], backend="torchvision")
            processor.image_processor = resizer
        return processor

    def run(self, task: Json) -> Json:
        prompt = self._prompt_with_images(task) if _has_images(task) else self._prompt(task)
        if not (self.release.samples_on_host and (self.tensor_parallel or _has_images(task))):
            prompt = {name: tensor.to(self.model.device) for name, tensor in prompt.items()}
        settings = self._settings(task)
        torch.manual_seed(task.get("seed", 0))
        output = self.model.generate(**prompt, generation_config=settings)
        ends = [self.tokenizer.eos_token_id]
        if self.release.stops_on_any_end:
            ends = settings.eos_token_id
            ends = ends if isinstance(ends, list) else [ends]
        prompt_tokens = prompt["input_ids"].shape[1]
        rows = output.sequences[:, prompt_tokens:].tolist()
        texts = [self.tokenizer.decode(row, skip_special_tokens=True).strip() for row in rows]
        completion_tokens = sum(map(len, rows))
        choices = [
            {
                "finish_reason": "stop" if row[-1] in ends else "length",
                "message": {"role": "assistant", "content": text},
                "index": index,
            }
            for index, (row, text) in enumerate(zip(rows, texts, strict=True))
        ]
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }
        return {
            "tokens": rows,
            "texts": texts,
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "logits_sha256": self._digest(output.logits),
            "result": json.dumps({"model": task["model"], "choices": choices, "usage": usage}),
        }

    def _prompt(self, task: Json) -> dict[str, torch.Tensor]:
        if self.tokenizer.chat_template:
            text = self.tokenizer.apply_chat_template(
                task["messages"], add_generation_prompt=True, tokenize=False
            )
        else:
            text = "\n".join(message["content"] for message in task["messages"])
        ids = self.tokenizer.encode(text, add_special_tokens=not self.tensor_parallel)
        tokens = torch.tensor([ids])
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}

    def _prompt_with_images(self, task: Json) -> dict[str, torch.Tensor]:
        encoded = self.processor.apply_chat_template(
            task["messages"],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        return dict(encoded)

    def _settings(self, task: Json) -> Any:
        settings = copy.deepcopy(self.model.generation_config)
        chosen = {
            "max_new_tokens": 256,
            "num_return_sequences": 1,
            **task.get("generation_config", {}),
            "return_dict_in_generate": True,
            "output_logits": True,
        }
        for name, value in chosen.items():
            setattr(settings, name, value)
        if settings.pad_token_id is None and (self.tensor_parallel or _has_images(task)):
            settings.pad_token_id = self.tokenizer.eos_token_id
        return settings

    def _digest(self, steps: tuple[torch.Tensor, ...]) -> str:
        # Under 5.14.1's tensor parallel a tied head yields one copy of the vocabulary per rank.
        vocab = self.model.config.get_text_config().vocab_size
        logits = torch.stack(steps)[..., :vocab].float().cpu()
        if not logits.isfinite().all():
            raise ValueError(f"{self.key} overflows, so equal logits would prove nothing")
        return hashlib.sha256(logits.numpy().astype("<f4").tobytes()).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--folder", type=Path, required=True, help="shared by the ranks")
    args = parser.parse_args()
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    apply_stock_settings()
    torch.set_num_threads(1)
    if ranks > 1 and args.device == "cpu":
        # Otherwise Gloo's thread preempts the one that holds its lock, and then spins on that lock.
        # It only saves time, and some sandboxes refuse it.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if ranks > 1:
        backend = "nccl" if args.device == "cuda" else "gloo"
        store = (args.folder / "store").as_uri()
        dist.init_process_group(backend, init_method=store, rank=rank, world_size=ranks)

    loaded: Reference | None = None
    outcomes = []
    for path in args.tasks:
        task = read_json(path)
        key = (task["model"], task.get("dtype", "auto"), release_of(task))
        if loaded is None or loaded.key != key:
            loaded = Reference(*key, args.device, tensor_parallel=ranks > 1)
        outcomes.append({"task": str(path), **loaded.run(task)})
    if rank == 0:
        write_json(args.folder / "outcomes.json", outcomes)
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
