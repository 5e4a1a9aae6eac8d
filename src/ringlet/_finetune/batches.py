"""A job's examples as the pipeline takes them. Nothing here depends on the machines or on the split."""

import torch
from torch.nn.utils.rnn import pad_sequence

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
        self._size, self._rows = self._recipe.batch_size, 2 if self._recipe.objective == "dpo" else 1
        self.largest = {"input_ids": torch.zeros(self._rows, longest, dtype=torch.int64)}
        self.validation = self._padded(job.validation.all())

    def __call__(self, index: int) -> list[MicroBatch]:
        """One for each example or pair. The pipeline packs them as its plan says."""
        return self._padded(self._job.training.batch(index, self._size, self._recipe.seed, self._rows))

    def sample(self) -> tuple[list[int], int]:
        """The shortest held-out prompt, and how many tokens may follow it."""
        prompt = min(map(_prompt, self._job.validation.all() or [self._job.training[0]]), key=len)
        return prompt, min(SAMPLE_TOKENS, self._recipe.max_length - len(prompt))

    def _padded(self, examples: list[Example]) -> list[MicroBatch]:
        return [_rows(examples[at : at + self._rows]) for at in range(0, len(examples), self._rows)]


def _rows(examples: list[Example]) -> MicroBatch:
    ids = pad_sequence([torch.from_numpy(each.input_ids) for each in examples], True, IGNORED)
    labels = pad_sequence([torch.from_numpy(each.labels) for each in examples], True, IGNORED)
    return {"input_ids": ids.clamp(min=0), "labels": labels, "attention_mask": ids != IGNORED}


def _prompt(example: Example) -> list[int]:
    first = int((example.labels != IGNORED).argmax())
    length = first if first > 1 else min(PROMPT_TOKENS, len(example.input_ids) // 2)
    prompt: list[int] = example.input_ids[:length].tolist()
    return prompt
