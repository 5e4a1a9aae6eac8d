import sys

from lab import needs_model, needs_module
from tests.launch.summaries import EXAMPLES, RUN, assert_trained_together, summaries


def test_hosts_with_different_data_end_with_the_same_weights(lab):
    needs_module("transformers")
    needs_module("accelerate")
    model = needs_model("distilbert/distilgpt2")
    # Each host has a text of its own, so equal weights cannot come from equal data.
    license = (EXAMPLES.parent / "LICENSE").read_text()
    texts = [lab.directory / "first.txt", lab.directory / "second.txt"]
    texts[0].write_text(license[:3000])
    texts[1].write_text(license[3000:6000])
    script = [
        EXAMPLES / "trainer_finetune.py",
        "--model",
        model,
        "--steps=2",
        "--batch=1",
        "--length=16",
        "--blocks=1",
    ]

    processes = [host.start([*RUN, *script, text]) for host, text in zip(lab.hosts(2), texts, strict=True)]
    processes.append(lab.host("lone").start([sys.executable, *script, texts[0]]))

    assert_trained_together(*summaries(processes))
