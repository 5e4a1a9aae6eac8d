"""`ringlet chat`, `ringlet evaluate` and `ringlet export`. Each imports torch only once it runs."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from ringlet._cli.finetune import check_installed, device_option, memory_option
from ringlet._cli.options import json_option
from ringlet._recipe import Resources
from ringlet._text import printable

_PATH, _COUNT = click.Path(path_type=Path), click.IntRange(min=1)
_out_argument = click.argument("out", type=click.Path(exists=True, file_okay=False, path_type=Path))
_base_option = click.option("--base", metavar="MODEL", help="Where the base model is, if it has moved.")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@click.command()
@_out_argument
@click.option("--prompt", metavar="TEXT", help="Print the answer to this alone, and end.")
@click.option("--compare", is_flag=True, help="Show the base model's answers too.")
@click.option("--system", metavar="TEXT", help="A system message.")
@click.option("--max-tokens", type=_COUNT, default=1024, metavar="N", help="In an answer. [1024]")
@click.option("--temperature", type=click.FloatRange(min=0), default=0.0, metavar="T", help="To sample. [0]")
@_base_option
@memory_option
@device_option
def chat(
    out: Path,
    prompt: str | None,
    compare: bool,
    system: str | None,
    max_tokens: int,
    temperature: float,
    base: str | None,
    memory: int | None,
    device: str | None,
) -> None:
    """Talk to a fine-tuned model. OUT is the --output folder of `ringlet finetune`, or OUT/best."""
    check_installed()
    from ringlet._results.chat import Chat
    from ringlet._results.loading import load
    from ringlet._results.result import Result

    result = Result(out, base)
    if system and not result.tokenizer.chat_template:
        raise click.UsageError("This model was trained with no chat template, so it takes no --system.")
    models = load(result, Resources(device, memory), compare)
    chats = {name: Chat(result, model, system, max_tokens, temperature) for name, model in models.items()}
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


@click.command()
@_out_argument
@click.argument("data")
@click.option("--columns", metavar="ROLE=NAME,...", help="As in `ringlet finetune`. [the run's]")
@click.option("--subset", metavar="NAME", help="Of a data set that has several.")
@click.option("--max-examples", type=_COUNT, metavar="N", help="Read only the first rows.")
@click.option(
    "--max-length", type=click.IntRange(min=2), metavar="N", help="Tokens in an example. [the run's]"
)
@_base_option
@memory_option
@device_option
@json_option
def evaluate(
    out: Path,
    data: str,
    columns: str | None,
    subset: str | None,
    max_examples: int | None,
    max_length: int | None,
    base: str | None,
    memory: int | None,
    device: str | None,
    as_json: bool,
) -> None:
    """Give the loss and the exact answers of a fine-tuned model, and of its base.

    OUT is the --output folder of `ringlet finetune`, or OUT/best. DATA is read as training read its own.
    """
    check_installed()
    from ringlet._results.evaluation import read, score
    from ringlet._results.loading import load
    from ringlet._results.result import Result

    result = Result(out, base)
    examples, stop, notes = read(result, data, columns, subset, max_examples, max_length)
    for note in notes:
        click.echo(f"{printable(note, 1000)}.", err=True)
    scores = {}
    for name, model in load(result, Resources(device, memory), compare=True).items():
        with click.progressbar(examples, label=f"Trying the {name}", file=sys.stderr) as shown:
            scores[name] = score(model(), shown, stop)
    if as_json:
        click.echo(json.dumps({"examples": len(examples)} | {n: s._asdict() for n, s in scores.items()}))
        return
    for name, (loss, exact, answers) in scores.items():
        exactly = f", {exact:,} of {answers:,} answers exact" if answers else ""
        click.echo(f"{name.capitalize() + ':':8}loss {loss:.4f}{exactly}")


@click.command()
@_out_argument
@click.option("--format", "kind", type=click.Choice(["merged", "gguf", "mlx"]), required=True)
@click.option("--output", type=_PATH, required=True, metavar="DIR", help="A new or empty folder.")
@click.option("--dtype", type=click.Choice(["float32", "float16", "bfloat16"]), help="Of merged weights.")
@click.option("--llama-cpp", type=_PATH, metavar="DIR", help="A copy of llama.cpp's source, for gguf.")
@_base_option
def export(
    out: Path, kind: str, output: Path, dtype: str | None, llama_cpp: Path | None, base: str | None
) -> None:
    """Write a fine-tuned model for other tools.

    OUT is the --output folder of `ringlet finetune`, or OUT/best.

    \b
    merged  a model folder, for transformers, vLLM and others
    gguf    one file for llama.cpp, and a Modelfile for Ollama
    mlx     an adapter for mlx-lm
    """
    check_installed()
    from ringlet._results import export, gguf
    from ringlet._results.result import Result

    converter = gguf.find_converter(llama_cpp) if kind == "gguf" else None
    click.echo(f"Exporting {out}...", err=True)
    usage = export.export(Result(out, base), kind, output.expanduser(), dtype, converter)
    click.echo(f"Done. To use it:\n{usage}")
