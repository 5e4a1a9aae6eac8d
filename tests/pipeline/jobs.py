"""Tiny models with real architectures, their data, and a plain transformers and peft loop to compare with."""

import torch

VOCABULARY = 96
WEIGHT_DECAY = 0.01
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SLIDING = {"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
SETTINGS = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 8},
    "gemma3_text": _SLIDING | {"final_logit_softcapping": 2.0},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}


def save_model(folder, kind, **settings):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **_SMALL | SETTINGS.get(kind, {}) | settings)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def batches(index, count=5):
    """Of unequal lengths, with prompts that are not trained on, with padding, and one with no label."""
    random = torch.Generator().manual_seed(index)
    made = []
    for number in range(count):
        ids = torch.randint(3, VOCABULARY, (1 + number % 2, 8 + (index + number) % 5), generator=random)
        mask, labels = torch.ones_like(ids), ids.clone()
        mask[1:, -3:], labels[1:, -3:] = 0, -100
        labels[:, : ids.shape[1] if number == 2 else 3] = -100
        made.append({"input_ids": ids, "attention_mask": mask, "labels": labels})
    return made


def pairs(index):
    """Micro-batches of one pair and of two: chosen rows, and then rejected ones with the same prompts."""
    made = []
    for count in 1, 2, 2:
        random = torch.Generator().manual_seed(10 * index + len(made))
        ids = torch.randint(3, VOCABULARY, (2 * count, 14), generator=random)
        ids[count:, :4] = ids[:count, :4]
        mask = torch.arange(14) < torch.randint(6, 15, (2 * count, 1), generator=random)
        labels = ids.masked_fill(~mask | (torch.arange(14) < 4), -100)
        made.append({"input_ids": ids, "attention_mask": mask.long(), "labels": labels})
    return made


VALIDATION = batches(10_000)
PROMPT = [5, 6, 7]


def lr(index):
    return 3e-3 * min((index + 1) / 2, 1)


def plain_loop(folder, steps, adapters=None, dtype=torch.float32):
    """`adapters` has peft's settings and the initial tensors. Returns the losses and the trained model."""
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).train()
    if adapters:
        settings, tensors = adapters
        model = peft.get_peft_model(model, peft.LoraConfig(**settings))
        assert set(tensors) == set(peft.get_peft_model_state_dict(model, save_embedding_layers=False))
        peft.set_peft_model_state_dict(model, tensors)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, weight_decay=WEIGHT_DECAY), []
    for index in range(steps):
        optimizer.zero_grad()
        loss = mean_loss(model, batches(index))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.param_groups[0]["lr"] = lr(index)
        optimizer.step()
        losses.append(loss.item())
    return losses, model.eval()


def mean_loss(model, micro_batches):
    counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in micro_batches]
    terms = [model(**batch).loss * count for batch, count in zip(micro_batches, counts, strict=True) if count]
    return sum(terms) / sum(counts)


def pipeline(group, folder, **settings):
    from ringlet.torch import Pipeline

    data = (pairs, pairs(10_000)) if settings.get("objective") == "dpo" else (batches, VALIDATION)
    return Pipeline(group, folder, *data, **{"lr": lr, "weight_decay": WEIGHT_DECAY} | settings)


def gathered(pipe):
    tensors = {}
    return tensors if pipe.gather(tensors.__setitem__) else None


def reference(folder, steps, lora_rank):
    """The plain loop, from the adapters that a pipeline starts with."""
    import ringlet

    adapters = None
    if lora_rank:
        with ringlet.join(size=1) as group, pipeline(group, folder, lora_rank=lora_rank) as pipe:
            adapters = pipe.adapter_config, gathered(pipe)
    return plain_loop(folder, steps, adapters)
