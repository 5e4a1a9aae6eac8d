"""Runs torch's own tests of Gloo, on ringlet or on Gloo, and prints what became of each.

The tests are those that the installed torch ships. They need `expecttest` and `hypothesis`.
"""

import collections
import inspect
import multiprocessing
import os
import re
import tempfile
import unittest

import click


@click.command(help=__doc__)
@click.option("--backend", type=click.Choice(["ringlet", "gloo"]), default="ringlet", show_default=True)
@click.option("--size", default=4, show_default=True, help="Processes in each test.")
@click.option("--only", default="", metavar="PATTERN", help="Of the tests' names.")
@click.option("--start", default="", metavar="NAME", help="Go on from this test.")
def main(backend, size, only, start):
    # The tests choose themselves by the backend's name, so they are always told that it is Gloo.
    os.environ |= {"BACKEND": "gloo", "WORLD_SIZE": str(size), "OMP_NUM_THREADS": "1"}
    os.environ |= {"RINGLET_INTERFACE": "loopback", "GLOO_SOCKET_IFNAME": "lo"}
    folder = tempfile.TemporaryDirectory()
    os.environ["INIT_METHOD"] = f"file://{folder.name}/store"
    os.environ.setdefault("DISTRIBUTED_TESTS_DEFAULT_TIMEOUT", "40")
    from torch.distributed import distributed_c10d as c10d
    from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend

    if backend == "ringlet":
        import ringlet.torch._backend.startup  # noqa: F401  Once, and not in each process.

        create = c10d._new_process_group_helper
        c10d._new_process_group_helper = lambda *args, **more: create(*args[:3], backend, *args[4:], **more)

    class Suite(TestDistBackend, DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

    Suite.setUpClass()
    counts = collections.Counter()
    for name in unittest.defaultTestLoader.getTestCaseNames(Suite):
        if name >= start and re.search(only, name):
            result = unittest.TestResult()
            if not needs_a_gpu(getattr(Suite, name)):
                Suite(name).run(result)
            faults = [text for _, text in result.errors + result.failures]
            outcome = "failed" if faults else "passed" if result.testsRun > len(result.skipped) else "skipped"
            counts[outcome] += 1
            print(outcome, name, *faults, flush=True)
    folder.cleanup()
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))


def needs_a_gpu(test):
    """Such a test would start its processes, only for them to skip it."""
    skips = re.compile(r"skip_if_\w+_gpu\.")
    found = inspect.unwrap(test, stop=lambda wrapper: skips.match(wrapper.__code__.co_qualname))
    return hasattr(found, "__wrapped__")


if __name__ == "__main__":
    main()
