"""Writes a GGUF, by llama.cpp's own converter, and a Modelfile for Ollama."""

import contextlib
import json
import mmap
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from ringlet._finetune.data.messages import turn
from ringlet._finetune.data.rows import BadData
from ringlet._models import files
from ringlet._results.adapter import Adapter
from ringlet._results.merging import write_merged
from ringlet._results.result import Result

MODEL = "model.gguf"
_CONVERTER = "convert_hf_to_gguf.py"
_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
# Stand-ins for the text of a message, from Unicode's private area.
_SYSTEM, _TEXT = "\ue010", "\ue011"


def find_converter(llama_cpp: Path | None) -> Path:
    found = llama_cpp / _CONVERTER if llama_cpp else Path(shutil.which(_CONVERTER) or "")
    if not found.is_file():
        raise ValueError(
            f"A GGUF is made by llama.cpp's {_CONVERTER}, which is not in {llama_cpp or 'the PATH'}. "
            "It needs no building:\n"
            "    git clone --depth 1 https://github.com/ggml-org/llama.cpp\n"
            "    pip install sentencepiece protobuf\n"
            "Then repeat this command with --llama-cpp llama.cpp"
        )
    return found


def write_gguf(
    result: Result, adapter: Adapter | None, folder: Path, dtype: str | None, converter: Path
) -> None:
    """Raises `ValueError`. The converter is given no file of code, and no way to the hub."""
    dtype = dtype or ("bfloat16" if result.recipe.dtype == "bfloat16" else "float16")
    (merged := folder / "merged").mkdir()
    write_merged(result, adapter, merged, dtype)
    _add_vocabulary(result, merged)
    name = f"{Path(result.record.model).name} fine-tuned"
    options = ["--outfile", str(folder / MODEL), "--outtype", _TYPES[dtype], f"--model-name={name}"]
    done = subprocess.run(
        [sys.executable, converter, merged, *options],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
    )
    shutil.rmtree(merged)
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
        advice = "Install that with pip" if "ModuleNotFound" in cause else "Its newest release may do better"
        raise ValueError(f"llama.cpp's converter failed: {cause}\n{advice}.")
    with (folder / MODEL).open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        if adapter and adapter.unties and data.find(b"\x0d" + bytes(7) + b"output.weight", 0, 1 << 26) < 0:
            raise ValueError(
                "This adapter changes the embedding and the head apart, and llama.cpp keeps them as one for "
                "this architecture. Use --format merged."
            )
    (folder / "Modelfile").write_text(_modelfile(result), "utf-8")


def _modelfile(result: Result) -> str:
    stops = result.tokenizer.convert_ids_to_tokens(result.stop)
    # Ollama's own defaults sample, and punish the repeats that code and JSON are made of.
    parameters = [*(f'stop "{token}"' for token in stops), "temperature 0", "repeat_penalty 1"]
    lines = [f"FROM ./{MODEL}", f'TEMPLATE """{_go_template(result)}"""']
    return "\n".join([*lines, *(f"PARAMETER {parameter}" for parameter in parameters), ""])


def _go_template(result: Result) -> str:
    """What the chat template is seen to write around each message. Ollama would only guess at it."""
    if not result.tokenizer.chat_template:
        return "{{ .Prompt }}"
    tokenizer, question = result.tokenizer, turn("user", _TEXT)
    # Ollama adds the first token itself, if the tokenizer does.
    added = tokenizer.bos_token if tokenizer.bos_token_id in tokenizer("a")["input_ids"][:1] else ""

    def around(*before: dict[str, str]) -> list[str]:
        text = result.prompt([*before, question]).text.removeprefix(added)
        return re.split(f"[{_SYSTEM}{_TEXT}]", text.replace("{{", '{{ "{{" }}'))

    start, to_answer, to_question, cue = around(question, turn("assistant", _TEXT))
    with contextlib.suppress(BadData):
        system = "{{ .System }}".join(around(turn("system", _SYSTEM))[:-1])
        start = "{{ if .System }}" + system + "{{ else }}" + start + "{{ end }}"
    asked = '{{ if eq .Role "user" }}{{ .Content }}{{ end }}'
    answered = '{{ if eq .Role "assistant" }}' + to_answer + "{{ .Content }}" + to_question + "{{ end }}"
    return start + "{{ range .Messages }}" + asked + answered + "{{ end }}" + cue


def _add_vocabulary(result: Result, folder: Path) -> None:
    """For a SentencePiece model, the converter reads that, and the older list of the special tokens."""
    if vocabulary := result.base.file("tokenizer.model"):
        shutil.copyfile(vocabulary, folder / vocabulary.name)
        added = {
            token.pop("id"): token for token in json.loads(result.files[files.TOKENIZER])["added_tokens"]
        }
        settings = json.loads((path := folder / "tokenizer_config.json").read_bytes())
        path.write_bytes(files.to_json(settings | {"added_tokens_decoder": added}))
