"""`ringlet chat`, `ringlet evaluate` and `ringlet export`. Each imports torch only once it runs."""

import contextlib
import functools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ringlet._cli.finetune import check_installed, memory_option
from ringlet._cli.options import Callback, json_option
from ringlet._recipe import Resources
from ringlet._text import printable

if TYPE_CHECKING:
    from ringlet._results.result import Result

_PATH, _COUNT = click.Path(path_type=Path), click.IntRange(min=1)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
device_option = click.option("--device", metavar="NAME", help="One, such as cpu, mps or cuda:1.")


def _command(callback: Callback) -> click.Command:
    """A command whose first argument is a result."""

    @click.command(epilog="OUT is the --output folder of `ringlet finetune`, or OUT/best.")
    @click.argument("out", type=click.Path(exists=True, file_okay=False, path_type=Path))
    @click.option("--base", metavar="MODEL", help="Where the base model is, if it has moved.")
    @functools.wraps(callback)
    def command(out: Path, base: str | None, **options: Any) -> None:
        check_installed()
        from ringlet._results.result import Result

        callback(Result(out, base), **options)

    return command


@_command
@click.option("--prompt", metavar="TEXT", help="Print the answer to this alone, and end.")
@click.option("--compare", is_flag=True, help="Show the base model's answers too.")
@click.option("--system", metavar="TEXT", help="A system message.")
@click.option("--max-tokens", type=_COUNT, default=1024, metavar="N", help="In an answer. [1024]")
@memory_option
@device_option
def chat(result: "Result", prompt: str | None, compare: bool, memory: int, device: str, **how: Any) -> None:
    """Talk to a fine-tuned model."""
    from ringlet._results.chat import Chat
    from ringlet._results.loading import load

    if how["system"] and not result.tokenizer.chat_template:
        raise click.UsageError("This model was trained with no chat template, so it takes no --system.")
    models = load(result, Resources(device, memory), compare)
    chats = {name: Chat(result, model, **how) for name, model in models.items()}
    for question in _questions() if prompt is None else [prompt]:
        for name, each in chats.items():
            if question == "/clear":
                each.turns.clear()
                continue
            if compare:
                click.secho(f"{name.capitalize()}: ", bold=True, nl=False)
            ended = each.answer(question, _show)
            click.echo()
            if not ended:
                click.echo("(Cut short by --max-tokens, or by the model's own limit.)", err=True)


def _questions() -> Iterator[str]:
    if typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  It gives `input` line editing and a history.
        click.echo("Type a message. /clear starts anew, and Ctrl-D ends.", err=True)
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " * typed).strip():
                yield line


def _show(text: str) -> None:
    click.echo(_CONTROL.sub(lambda found: printable(found[0]), text), nl=False)


@_command
@click.argument("data")
@click.option("--columns", metavar="ROLE=NAME,...", help="As in `ringlet finetune`. [the run's]")
@click.option("--subset", metavar="NAME", help="Of a data set that has several.")
@click.option("--max-examples", "most", type=_COUNT, metavar="N", help="Read only the first rows.")
@click.option(
    "--max-length", "length", type=click.IntRange(min=2), metavar="N", help="In tokens. [the run's]"
)
@memory_option
@device_option
@json_option
def evaluate(result: "Result", data: str, memory: int, device: str, as_json: bool, **how: Any) -> None:
    """Give the loss and the exact answers on DATA, of a fine-tuned model and of its base."""
    from ringlet._results.evaluation import read, score
    from ringlet._results.loading import load

    examples, stop, notes = read(result, data, **how)
    for note in notes:
        click.echo(f"{printable(note, 1000)}.", err=True)
    scores = {}
    for name, model in load(result, Resources(device, memory), compare=True).items():
        with click.progressbar(examples, label=f"Trying the {name}", file=sys.stderr) as shown:
            scores[name] = found = score(model(), shown, stop)
        exactly = f", {found['exact']:,} of {found['answers']:,} answers exact" if found["answers"] else ""
        click.echo(f"{name.capitalize() + ':':8}loss {found['loss']:.4f}{exactly}", err=as_json)
    if as_json:
        click.echo(json.dumps(scores))


@_command
@click.option("--format", "kind", type=click.Choice(["merged", "gguf", "mlx"]), required=True)
@click.option("--output", type=_PATH, required=True, metavar="DIR", help="A new or empty folder.")
@click.option("--dtype", type=click.Choice(["float32", "float16", "bfloat16"]), help="Of merged weights.")
@click.option("--llama-cpp", type=_PATH, metavar="DIR", help="A copy of llama.cpp's source, for gguf.")
def export(result: "Result", kind: str, output: Path, dtype: str | None, llama_cpp: Path | None) -> None:
    """Write a fine-tuned model for other tools.

    \b
    merged  a model folder, for transformers, vLLM and others
    gguf    one file for llama.cpp, and a Modelfile for Ollama
    mlx     an adapter for mlx-lm
    """
    from ringlet._results import export, gguf

    converter = gguf.find_converter(llama_cpp) if kind == "gguf" else None
    click.echo(f"Exporting {result.folder}...", err=True)
    click.echo(f"Done. To use it:\n{export.export(result, kind, output.expanduser(), dtype, converter)}")
