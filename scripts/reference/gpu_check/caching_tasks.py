"""The tasks of the `caching` section. Their lengths decide which pages they share and fill."""

from pathlib import Path

from reference.shapes import Json
from reference.tasks import FILTERS, task, text_of, write_tasks

PAGE = 64
# The pool that the tasks for an eviction and for a preemption overfill.
SMALL_CACHE = 8 * PAGE
# The same for `brief_preemption`.
SMALLEST_CACHE = 6 * PAGE
LONG_ANSWER = 440
BRIEF_ANSWER = 74

# The chat template's tokens before and after a message.
_OPENING, _CLOSING = 6, 13
# The first patches of every family's picture lie on both sides of the second page's end.
PICTURE_START = 2 * PAGE - 6
_TWO_ROWS: Json = {**FILTERS, "num_return_sequences": 2}


def _prompt(tokens: int, first: str = "") -> str:
    return (first + text_of(tokens))[: tokens - _OPENING - _CLOSING]


class Tasks:
    """Each method writes one group of tasks, which must be submitted together and in order."""

    def __init__(self, model: Path, folder: Path, lead: int = 0) -> None:
        """`lead` is how many more tokens the shared prefix has, in whole pages."""
        self._model, self._folder, self.lead = model, folder, lead

    def shared_text(self) -> list[Path]:
        """The second parts from the first in its fourth page, and the third repeats the first."""
        prompt = _prompt(self.lead + 300)
        branch = prompt[: self.lead + 200] + "And the southern one?"
        tasks = {
            "first": self._task(prompt, 3),
            "branch": self._task(branch, 3, **_TWO_ROWS),
            "repeat": self._task(prompt, 2, **FILTERS),
        }
        return write_tasks(self._folder, tasks)

    def shared_picture(self) -> list[Path]:
        """They part from the first right after its picture, long after it, and at the picture."""
        # Only the vision models need Pillow.
        from reference.vision.tasks import image

        def about(seed: int, question: str, **generation: object) -> Json:
            before = {"type": "text", "text": text_of(PICTURE_START - _OPENING)}
            content = [before, image(120, 120, seed)]
            content += [{"type": "text", "text": question}] if question else []
            return self._task(content, 2, **generation)

        tasks = {
            "picture": about(0, text_of(130)),
            "inside-picture": about(0, "", **_TWO_ROWS),
            "past-picture": about(0, text_of(130) + "?"),
            "other-picture": about(1, ""),
        }
        return write_tasks(self._folder, tasks)

    def eviction(self, pages: int) -> list[Path]:
        """In the small cache they run in turn, and the second's `pages` evict the first's."""
        tasks = {
            "evicted": self._task(_prompt(300, "A"), 3),
            "evicting": self._task(_prompt(pages * PAGE - 10, "B"), 3),
            "evicted-again": self._task(_prompt(300, "A"), 3, **_TWO_ROWS),
        }
        return write_tasks(self._folder, tasks)

    def preemption(self) -> list[Path]:
        """Four rows fill the small cache only after 70 tokens each, and two rows after 198."""
        tasks = {
            "oldest": self._task(_prompt(58, "C"), 210),
            "preempted-greedy": self._task(_prompt(58, "D"), 210),
            "preempted-rows": self._task(_prompt(58, "E"), 90, **_TWO_ROWS),
        }
        return write_tasks(self._folder, tasks)

    def brief_preemption(self) -> list[Path]:
        """Three rows fill the smallest cache after 70 tokens each."""
        tasks = {
            "brief-oldest": self._task(_prompt(58, "F"), BRIEF_ANSWER),
            "brief-preempted": self._task(_prompt(58, "G"), BRIEF_ANSWER, **_TWO_ROWS),
        }
        return write_tasks(self._folder, tasks)

    def long_answers(self) -> list[Path]:
        """The rows of the first need 16 pages, unless they release those behind a window."""
        tasks = {
            "long-rows": self._task(_prompt(58, "H"), LONG_ANSWER, **_TWO_ROWS),
            "long-greedy": self._task(_prompt(58, "I"), LONG_ANSWER),
        }
        return write_tasks(self._folder, tasks)

    def wide_batch(self) -> list[Path]:
        """72 rows, which is more than one decode pass takes."""
        settings = {**FILTERS, "num_return_sequences": 8}
        tasks = {
            f"wide-{index}": self._task(_prompt(30 + 9 * index, f"{index}"), 40, **settings)
            for index in range(9)
        }
        return write_tasks(self._folder, tasks)

    def _task(self, content: str | list[Json], new_tokens: int, **generation: object) -> Json:
        plain = task(self._model, "bfloat16", "", 7, max_new_tokens=new_tokens, **generation)
        return {**plain, "messages": [{"role": "user", "content": content}]}


def picture_end(outcome: Json) -> int:
    """Where the picture ends, from the outcome of a task that asks nothing after it."""
    return int(outcome["prompt_tokens"]) - _CLOSING
