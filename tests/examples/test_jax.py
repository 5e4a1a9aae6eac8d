import sys

from lab import needs_module
from tests.launch.summaries import EXAMPLES, summaries


def test_hosts_with_different_data_end_with_the_same_weights(lab):
    needs_module("jax")
    first, second = summaries(
        [host.start([sys.executable, EXAMPLES / "jax_elastic.py"]) for host in lab.hosts(2)]
    )

    assert {(first.rank, first.size), (second.rank, second.size)} == {(0, 2), (1, 2)}
    assert first.weights == second.weights
    assert first.loss != second.loss
    assert max(first.loss, second.loss) < 0.1  # Always guessing zero gives 0.8.
