"""`--report-to`: the reporter's events, for TensorBoard or Weights & Biases."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from ringlet._extras import require

FIGURES = ("loss", "validation_loss", "tokens_per_second", "members")


@contextlib.contextmanager
def tracking(tool: str | None, folder: Path) -> Iterator[Callable[[str, float, int], object]]:
    """Gives what takes a figure's name, value and step. The tool's files go in a folder of its name."""
    if tool is None:
        yield lambda name, value, step: None
    elif (library := require(tool, tool)).__name__ == "tensorboard":
        with require("torch.utils.tensorboard", tool).SummaryWriter(folder / tool) as writer:
            yield writer.add_scalar
    else:
        try:  # As a context manager, the run would print a traceback for Ctrl-C.
            run = library.init(dir=folder, name=folder.resolve().name, settings={"console": "off"})
            yield lambda name, value, step: run.log({name: value}, step)
        except library.Error as error:
            raise ValueError(f"--report-to wandb: {error}") from None
        finally:
            library.finish()
