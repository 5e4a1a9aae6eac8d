"""Writes an adapter as mlx-lm keeps one."""

import re
import shlex
from pathlib import Path

import safetensors.torch
from torch import Tensor

from ringlet._finetune import endings
from ringlet._log import log
from ringlet._models import files
from ringlet._results.adapter import Adapter
from ringlet._results.result import Result

# The part of a checkpoint's name that mlx-lm keeps. It makes two other maps of `kv_b_proj`.
_KEPT = re.compile(r"(?:model\.|language_model\.)*(layers\.(?!.*kv_b_proj).+|embed_tokens|lm_head)\.weight")
_INSTEAD = "Use --format merged, which mlx-lm also opens."


def write_adapter(result: Result, adapter: Adapter, folder: Path) -> str:
    """Returns the options that `mlx_lm.generate` needs for the base. Raises `ValueError`."""
    if adapter.unties:
        raise ValueError(
            f"This adapter changes the embedding and the head apart, and mlx-lm keeps them as one. {_INSTEAD}"
        )
    if adapter.names.packings:
        raise ValueError(f"mlx-lm cannot open a base in bitsandbytes' 4 bits. {_INSTEAD}")
    base, factors = result.base, dict[str, Tensor]()
    whole = "language_model." * ("text_config" in base.settings)
    for name, change in adapter.changes.items():
        if not (kept := _KEPT.fullmatch(stored := adapter.names.stored([name])[0])):
            raise ValueError(f"ringlet does not know what mlx-lm calls {stored}. {_INSTEAD}")
        path = whole + "model." * (kept[1] != "lm_head") + kept[1]
        a, b = (change.left, change.right) if change.inputs_first else (change.right.T, change.left.T)
        factors |= {f"{path}.lora_a": a.contiguous(), f"{path}.lora_b": b.contiguous()}
    keys = sorted({name.rpartition(".")[0] for name in factors})
    parameters = {"rank": len(b), "scale": change.scale, "dropout": 0.0, "keys": keys}
    config = {"model": base.name, "fine_tune_type": "lora", "num_layers": base.config.num_hidden_layers}
    safetensors.torch.save_file(factors, folder / "adapters.safetensors")
    (folder / "adapter_config.json").write_bytes(files.to_json(config | {"lora_parameters": parameters}))

    # mlx-lm takes the template and the stop tokens from the base, whatever lies beside an adapter.
    tokenizer = base.tokenizer()
    if tokenizer.chat_template != result.tokenizer.chat_template:
        log.warning("mlx-lm will not apply the chat template that training added to the base. %s", _INSTEAD)
    generation = endings.generation_settings(base, base.files(tokenizer))
    extra = sorted(set(result.stop) - endings.stopping_for(base, tokenizer, generation, look=False).ids)
    stops = ["--extra-eos-token", *tokenizer.convert_ids_to_tokens(extra)] if extra else []
    return shlex.join(["--model", base.name, *stops])
