"""TRL's `DPOTrainer` on the batches of `jobs.pairs`."""

import torch

from tests.pipeline import jobs


def trl_losses(folder, config, tensors, steps, scratch, beta=0.1):
    """From the adapter with peft's `config` and these `tensors`. TRL chooses the reference."""
    import datasets
    import peft
    import transformers
    import trl

    from tests.finetune import tiny

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model = peft.get_peft_model(model, peft.LoraConfig(**config))
    peft.set_peft_model_state_dict(model, tensors)
    rows = [row for index in range(steps) for batch in jobs.pairs(index) for row in _rows(batch)]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1.0, weight_decay=jobs.WEIGHT_DECAY)
    settings = trl.DPOConfig(
        str(scratch),
        beta=beta,
        max_steps=steps,
        per_device_train_batch_size=len(rows) // steps,
        train_sampling_strategy="sequential",
        logging_steps=1,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )

    class Trainer(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    trainer = Trainer(
        model,
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, jobs.lr)),
    )
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def _rows(batch):
    answers = [labels[labels != -100].tolist() for labels in batch["labels"]]
    half = len(answers) // 2
    return [
        {"prompt_ids": ids[:4].tolist(), "chosen_ids": chosen, "rejected_ids": rejected}
        for ids, chosen, rejected in zip(
            batch["input_ids"][:half], answers[:half], answers[half:], strict=True
        )
    ]
