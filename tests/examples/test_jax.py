import sys

from lab import needs_module
from tests.launch.summaries import EXAMPLES, assert_trained_together, summaries


def test_hosts_with_different_data_end_with_the_same_weights(lab):
    needs_module("jax")
    command = [sys.executable, EXAMPLES / "jax_elastic.py"]
    processes = [host.start(command) for host in lab.hosts(2)]
    processes.append(lab.host("lone").start(command, env={"RINGLET_SIZE": 1}))
    first, second, alone = summaries(processes)

    assert_trained_together(first, second, alone)
    assert first.loss != second.loss
    assert max(first.loss, second.loss) < 0.1  # Always guessing zero gives 0.8.
