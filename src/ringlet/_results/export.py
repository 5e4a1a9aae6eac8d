"""Writes a result for another tool, with a model card. The folder gets all of it, or nothing."""

import shlex
import tempfile
from pathlib import Path

from huggingface_hub import ModelCardData
from msgspec.structs import asdict

from ringlet._results import gguf, mlx
from ringlet._results.adapter import Adapter
from ringlet._results.merging import write_merged
from ringlet._results.result import Result
from ringlet._text import printable


def export(result: Result, kind: str, folder: Path, dtype: str | None, converter: Path | None) -> str:
    """Returns how to use what it wrote. A GGUF needs a `converter`. Raises `ValueError`."""
    adapter, path = None if result.full else Adapter(result), shlex.quote(str(folder))
    own = result.recipe.dtype
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(not file.name.startswith(".") for file in folder.iterdir()):
            raise ValueError(f"{folder} is not empty. Give a new folder as --output.")
        with tempfile.TemporaryDirectory(prefix=".part-", dir=folder) as name:
            draft = Path(name)
            if converter:
                gguf.write_gguf(result, adapter, draft, dtype or own.replace("32", "16"), converter)
                usage = f"llama-cli -m {path}/{gguf.MODEL}\nollama create my-model -f {path}/Modelfile"
            elif kind == "mlx" and adapter:
                usage = f"mlx_lm.generate {mlx.write_adapter(result, adapter, draft)} --adapter-path {path}"
            else:
                write_merged(result, adapter, draft, dtype or own)
                usage = f"transformers.pipeline(model={str(folder)!r}, task='text-generation')\n"
                usage += f"mlx_lm.generate --model {path}"
            (draft / "README.md").write_text(_card(result), "utf-8")
            for file in draft.iterdir():
                file.rename(folder / file.name)
    except OSError as error:
        raise ValueError(f"Cannot export to {folder}: {error}.") from None
    return usage


def _card(result: Result) -> str:
    """It may be published, so it quotes no example."""
    record, base = result.record, result.record.model if result.record.commit else None
    header = ModelCardData(base_model=base, pipeline_tag="text-generation", tags=["ringlet"]).to_yaml()
    losses = record.validation_losses
    facts = asdict(record.recipe) | {
        "model": record.model,
        "revision": record.commit,
        "examples": record.data,
    }
    facts |= {"steps": record.steps, "epochs": None}
    facts |= {"validation loss before": losses.get(0), "validation loss after": losses.get(record.steps)}
    rows = "".join(f"| {name} | {_code(value)} |\n" for name, value in facts.items() if value is not None)
    return (
        f"---\n{header}\n---\n\n# {_code(record.model)}, fine-tuned on {_code(record.data)}\n\n"
        f"{'All weights were' if result.full else 'A LoRA adapter was'} trained with `ringlet finetune`. "
        f"The base's licence applies.\n\n| Setting | Value |\n|---|---|\n{rows}"
    )


def _code(value: object) -> str:
    """For a table in Markdown. A path loses its folders."""
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    text = Path(text).name if text.startswith(("/", "~", ".")) else text
    return "`" + printable(text).replace("`", "'").replace("|", "\\|") + "`"
