"""Makes the tests' share of the cases and its outcomes, laid out as `reference.fixtures` does."""

from reference.files import write_json
from reference.fixtures import maker_arguments, write_expected
from reference.transformers_5_19.cases import CASES

# Where 5.19.0 differs from 5.14.1, on one rank and tensor parallel.
_WHOLE = ("qwen3-5", "qwen3-5-ungrouped", "vision-qwen3-5", "vision-qwen3-vl")
_SHARDED = ("qwen3-5", "llama-tied", "gemma3")


def main() -> None:
    folder, tasks_only = maker_arguments(__doc__)

    names = list(CASES if tasks_only else dict.fromkeys(_WHOLE + _SHARDED))
    tasks = {name: CASES[name].write(folder, name) for name in names}
    if tasks_only:
        write_json(folder / "tasks.json", {name: list(map(str, tasks[name])) for name in names})
        return
    whole = [it for name in _WHOLE for it in tasks[name] if not it.name.startswith("float16")]
    sharded = [it for name in _SHARDED for it in tasks[name] if it.name.startswith("float32")]
    write_expected(folder, names, whole, sharded)


if __name__ == "__main__":
    main()
