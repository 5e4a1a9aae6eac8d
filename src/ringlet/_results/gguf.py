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


def write_gguf(result: Result, adapter: Adapter | None, folder: Path, dtype: str, converter: Path) -> None:
    """Raises `ValueError`. The converter is given no file of code, and no way to the hub."""
    (merged := folder / "merged").mkdir()
    write_merged(result, adapter, merged, dtype)
    # Of a SentencePiece model, the converter reads that file, and the older list of the special tokens.
    if vocabulary := result.base.file("tokenizer.model"):
        shutil.copyfile(vocabulary, merged / vocabulary.name)
        added = {key: token.__getstate__() for key, token in result.tokenizer.added_tokens_decoder.items()}
        settings = json.loads((path := merged / "tokenizer_config.json").read_bytes())
        path.write_bytes(files.to_json(settings | {"added_tokens_decoder": added}))
    command = [sys.executable, str(converter), str(merged), "--outfile", str(folder / MODEL)]
    command += ["--outtype", _TYPES[dtype], f"--model-name={Path(result.record.model).name} fine-tuned"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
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
    stops = [f'stop "{token}"' for token in result.tokenizer.convert_ids_to_tokens(result.stop)]
    # Ollama's own defaults sample, and punish the repeats that code and JSON are made of.
    parameters = "".join(f"PARAMETER {each}\n" for each in [*stops, "temperature 0", "repeat_penalty 1"])
    text = f'FROM ./{MODEL}\nTEMPLATE """{_go_template(result)}"""\n{parameters}'
    (folder / "Modelfile").write_text(text, "utf-8")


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
