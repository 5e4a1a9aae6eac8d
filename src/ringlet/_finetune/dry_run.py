"""`--dry-run`: the examples as they would be trained, and the plan for this machine alone."""

import itertools

import numpy as np
import tokenizers

from ringlet._api import form_group
from ringlet._finetune.batches import Batches
from ringlet._finetune.data import Source
from ringlet._finetune.data.examples import IGNORED
from ringlet._finetune.preparation import prepare
from ringlet._finetune.reporter import Reporter
from ringlet._models import files
from ringlet._pipeline.planning.planner import DoesNotFit
from ringlet._recipe import Request, Resources
from ringlet._settings import Settings
from ringlet.torch._pipeline import Listener, RecipePipeline
from ringlet.torch._stage.feed import Feed
from ringlet.torch._stage.weights import listed_only

SHOWN = 3


def dry_run(asked: Request, source: Source, resources: Resources, reporter: Reporter) -> None:
    alone = Settings(size=1)
    job, origin = prepare(asked, source, alone.terms(), reporter)
    tokenizer = tokenizers.Tokenizer.from_buffer(job.files[files.TOKENIZER])
    for index in np.unique(np.linspace(0, len(job.training) - 1, SHOWN, dtype=int)).tolist():
        ids, labels = job.training[index]
        runs = itertools.groupby(zip(ids.tolist(), labels, strict=True), key=lambda pair: pair[1] != IGNORED)
        parts = [(bool(trained), tokenizer.decode([t for t, _ in run], False)) for trained, run in runs]
        reporter.example(index + 1, len(ids), parts)
    reporter.job(job.description)
    reporter.say("Measuring this machine for the plan...")

    recipe, batches = job.description.recipe, Batches(job)
    feed = Feed(batches, batches.validation, recipe.lr, batches.largest)
    try:
        with form_group(alone, alone.terms()) as group:
            (weights := listed_only(origin)).adapter = job.adapter
            RecipePipeline(group, weights, feed, recipe, resources, Listener(reporter.plan)).close()
    except DoesNotFit as shortage:
        reporter.dry_run(str(shortage))
    else:
        reporter.dry_run(None)
