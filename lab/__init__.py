"""Hosts, networks and processes for ringlet's tests and benchmarks. Not part of the installed package.

    def worker(size):
        with ringlet.join(size=size) as group:
            return group.all_reduce(np.ones(1))

    with Lab() as lab:
        workers = [host.start(worker, size=3) for host in lab.hosts(3)]
        assert results(workers) == [[3.0]] * 3

`Lab` needs Linux. `Local` starts the same kind of processes on the loopback interface, anywhere.
"""

from lab.child import listen, report
from lab.faults import flapping
from lab.host import Host, Interface
from lab.isolation import isolate
from lab.local import Local
from lab.needs import needs_commit, needs_llama_cpp, needs_model, needs_module, needs_namespaces, needs_tool
from lab.network import Lab, Switch
from lab.process import Process, ProcessError, RemoteError, alive, results, wait_until

__all__ = [
    "Host",
    "Interface",
    "Lab",
    "Local",
    "Process",
    "ProcessError",
    "RemoteError",
    "Switch",
    "alive",
    "flapping",
    "isolate",
    "listen",
    "needs_commit",
    "needs_llama_cpp",
    "needs_model",
    "needs_module",
    "needs_namespaces",
    "needs_tool",
    "report",
    "results",
    "wait_until",
]
