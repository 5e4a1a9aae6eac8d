"""A job's examples as the pipeline takes them. Nothing here depends on the machines or on the split."""

import torch

from ringlet._finetune.data.examples import IGNORED, Example
from ringlet._finetune.job import Job

MicroBatch = dict[str, torch.Tensor]

SAMPLE_TOKENS = 32
# Of plain text, which has no prompt of its own.
PROMPT_TOKENS = 16


class Batches:
    def __init__(self, job: Job) -> None:
        self._job, self._recipe = job, job.description.recipe
        longest = max(job.training.longest, job.validation.longest)
        self.largest = {"input_ids": torch.zeros(1, longest, dtype=torch.int64)}
        self.validation = [*map(_alone, job.validation.all())]

    def __call__(self, index: int) -> list[MicroBatch]:
        """One for each example. The pipeline packs them as its plan says."""
        return [*map(_alone, self._job.training.batch(index, self._recipe.batch_size, self._recipe.seed))]

    def sample(self) -> tuple[list[int], int]:
        """The shortest held-out prompt, and how many tokens may follow it."""
        prompt = min(map(_prompt, self._job.validation.all() or [self._job.training[0]]), key=len)
        return prompt, min(SAMPLE_TOKENS, self._recipe.max_length - len(prompt))


def _alone(example: Example) -> MicroBatch:
    return {
        "input_ids": torch.from_numpy(example.input_ids)[None],
        "labels": torch.from_numpy(example.labels)[None],
    }


def _prompt(example: Example) -> list[int]:
    first = int((example.labels != IGNORED).argmax())
    length = first if first > 1 else min(PROMPT_TOKENS, len(example.input_ids) // 2)
    prompt: list[int] = example.input_ids[:length].tolist()
    return prompt
