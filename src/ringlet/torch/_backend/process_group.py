"""The object that torch.distributed holds for a group: its life, its names, and its messages."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed.distributed_c10d import _world

from ringlet._api import Group
from ringlet._group.collectives import Collectives, dispatcher_of
from ringlet.torch._backend import operations
from ringlet.torch._backend.arguments import only, unsupported
from ringlet.torch._backend.collectives import TorchCollectives
from ringlet.torch._backend.jobs import Jobs
from ringlet.torch._backend.messages import MessageWork
from ringlet.torch._backend.timeouts import seconds_of
from ringlet.torch._backend.untraced import untraced
from ringlet.torch._backend.work import BackendError, Work

T = TypeVar("T")
# torch's tags have 32 bits, so no program has this one.
_ROLL_CALL = 1 << 40


@untraced
class ProcessGroupRinglet(TorchCollectives, dist.ProcessGroup):  # type: ignore[misc]
    """On a `Group`, it owns that and closes it. Otherwise it is on a subgroup of one."""

    def __init__(self, group: Collectives, store: Store, timeout: timedelta) -> None:
        dist.ProcessGroup.__init__(self, group.rank, group.size)  # type: ignore[call-arg]
        TorchCollectives.__init__(
            self, Jobs(dispatcher_of(group), seconds_of(timeout)), group.rank, group.size
        )
        self._group, self._store = group, store
        self._name = self._description = ""
        self._uses: Counter[tuple[object, ...]] = Counter()
        self._alone_in_config = False

    def subgroup(
        self, name: str, ranks: list[int], store: Store, timeout: timedelta
    ) -> "ProcessGroupRinglet":
        # torch may use a name again once its group is destroyed.
        self._uses[name, *ranks] += 1
        subgroup = dispatcher_of(self._group).subgroup(f"torch-{name}-{self._uses[name, *ranks]}", ranks)
        return ProcessGroupRinglet(Collectives(subgroup), store, timeout)

    def enqueue(self, kind: str, job: Callable[[Collectives], object], outputs: list[torch.Tensor]) -> Work:
        """Run `job`, which may make blocking calls on the ringlet group, in order with torch's calls."""
        return self._submit(kind, lambda: job(self._group), outputs, None)

    def call(self, kind: str, job: Callable[[Collectives], object]) -> None:
        """`enqueue` and wait. Unless calls are pending, it runs on this thread, and so on its CUDA stream."""
        self._submit(kind, lambda: job(self._group), [], SimpleNamespace(asyncOp=False)).wait()

    def gather_values(self, value: T, kind: type[T]) -> list[T]:
        """Every rank's value. Unlike `all_gather_object`, it unpickles nothing."""
        data, parts = np.frombuffer(msgspec.msgpack.encode(value), np.uint8), []
        self.call("all_gather", lambda _: parts.extend(operations.gather_ragged(self._jobs.run, data)))
        return [msgspec.msgpack.decode(part.tobytes(), type=kind) for part in parts]

    def label(self, rank: int) -> str:
        """The rank's machine, as the user knows it."""
        return dispatcher_of(self._group).node.name(self._group.members[rank].id)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Gloo's roll call, in Gloo's words: rank 0 hears from every rank, and then answers them all."""
        limit, me = self._jobs.limit if timeout is None else seconds_of(timeout), self.rank()
        if me:
            limit += self._jobs.limit  # It is for rank 0 to say who is missing.
            if not (lost := self._call_roll("send", [0], limit) or self._call_roll("recv", [0], limit)):
                return
            words = f"Rank {me} successfully reached monitoredBarrier, but received errors while waiting for "
            words += "send/recv from rank 0"
        else:
            others = range(1, self.size())
            if not (lost := self._call_roll("recv", others, limit) or self._call_roll("send", others, limit)):
                return
            who = f"Ranks {', '.join(map(str, lost))}" if wait_all_ranks else f"Rank {min(lost)}"
            words = f"{who} failed to pass monitoredBarrier in {limit * 1000:.0f} ms"
            words += ". Rank 0 timed out in monitoredBarrier" * (not limit)
        runner = dispatcher_of(self._group).runner("monitored_barrier")
        runner.stop("this process left the group when a monitored barrier failed")
        runner.leave()
        raise type(lost[min(lost)])(f"{words}. {lost[min(lost)]}")

    def _call_roll(self, kind: str, ranks: Iterable[int], limit: float) -> dict[int, BackendError]:
        """Exchange a message with each of `ranks` within `limit` seconds. Returns those that failed."""
        deadline, failed = time.monotonic() + limit, {}
        token = torch.zeros(1, device="cpu")
        works = {rank: MessageWork(self._group, kind, token, rank, _ROLL_CALL, limit) for rank in ranks}
        for rank, work in works.items():
            try:
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.001)))
            except BackendError as error:
                failed[rank] = error
        return failed

    def send(self, tensors: list[torch.Tensor], dst: int, tag: int = 0) -> Work:
        return MessageWork(self._group, "send", only("send", tensors), dst, tag, self._jobs.limit)

    def recv(self, tensors: list[torch.Tensor], src: int | None, tag: int = 0) -> Work:
        return MessageWork(self._group, "recv", only("recv", tensors), src, tag, self._jobs.limit)

    def recv_anysource(self, tensors: list[torch.Tensor], tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    def set_timeout(self, timeout: timedelta) -> None:
        self._jobs.limit = seconds_of(timeout)

    def shutdown(self) -> None:
        """Finish what was started, then leave."""
        self._close(False)

    def abort(self) -> None:
        self._close(True)

    def _close(self, hurry: bool) -> None:
        dispatcher = dispatcher_of(self._group)
        if isinstance(self._group, Group):
            if hurry:
                dispatcher.engine.hurry()
            dispatcher.close()
        elif not (dispatcher.closed or dispatcher.node.thread.forked):
            dispatcher.leave(0.0 if hurry else dispatcher.node.settings.timeout)

    def _submit(self, kind: str, job: Callable[[], object], outputs: list[torch.Tensor], opts: Any) -> Work:
        # torch would silently let this group stand in for the other backend, and tells only by now.
        if not self._alone_in_config and (config := _world.pg_backend_config.get(self)):
            if any(not entry.endswith(":ringlet") for entry in config.split(",")):
                raise unsupported(f"sharing a group with another backend, as in '{config}'. Use new_group")
            self._alone_in_config = True
        return super()._submit(kind, job, outputs, opts)

    # torch's base class would look these up on a C++ backend, which this group does not have.

    def getBackendName(self) -> str:
        return "ringlet"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        if self not in _world.pg_map:  # While torch makes the group, it hooks into each device's C++ backend.
            return []
        accelerator = torch.accelerator.current_accelerator()
        return [torch.device("cpu"), *([accelerator] if accelerator else [])]

    def _get_backend(self, device: torch.device) -> Any:
        """torch asks a backend what else it can do."""
        return SimpleNamespace(
            name=self.name,
            options=SimpleNamespace(_timeout=timedelta(seconds=self._jobs.limit)),
            _set_default_timeout=self.set_timeout,
            supports_splitting=False,
            supports_coalescing=False,
        )

    def _start_coalescing(self, device: torch.device) -> NoReturn:
        raise unsupported("_coalescing_manager with a device. Leave `device` out")

    def split_group(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise unsupported("split_group. Use new_group")

    def merge_remote_group(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise unsupported("merge_remote_group")

    def _get_sequence_number_for_group(self) -> int:
        return self._jobs.submitted

    def _register_on_completion_hook(self, hook: object) -> NoReturn:
        raise unsupported("completion hooks")
