import sys

import pytest

from lab import needs_module
from tests.launch.summaries import EXAMPLES, RUN, assert_trained_together, summaries


@pytest.mark.parametrize(("script", "prefix"), [("mlx_ring.py", RUN), ("mlx_elastic.py", [sys.executable])])
def test_hosts_with_different_data_end_with_the_same_weights(lab, script, prefix):
    needs_module("mlx")
    hosts = lab.hosts(2)
    processes = [host.start([*prefix, EXAMPLES / script]) for host in hosts]
    processes.append(lab.host("lone").start([sys.executable, EXAMPLES / script], env={"RINGLET_SIZE": 1}))
    first, second, alone = summaries(processes)

    assert_trained_together(first, second, alone)
    assert first.loss != second.loss
    assert max(first.loss, second.loss) < 0.1  # Always guessing zero gives 0.8.
