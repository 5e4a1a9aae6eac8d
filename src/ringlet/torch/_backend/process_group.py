"""The object that torch.distributed holds for a group: its life, its names, and its messages."""

from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed.distributed_c10d import _world

from ringlet._api import Group
from ringlet._group.collectives import Collectives
from ringlet.torch._backend import messages
from ringlet.torch._backend.arguments import only, unsupported
from ringlet.torch._backend.collectives import TorchCollectives
from ringlet.torch._backend.lane import Lane
from ringlet.torch._backend.work import Work


class ProcessGroupRinglet(TorchCollectives, dist.ProcessGroup):  # type: ignore[misc]
    """On a `Group`, it owns that and closes it. Otherwise it is on a subgroup of one."""

    def __init__(self, group: Collectives, store: Store, timeout: timedelta) -> None:
        dist.ProcessGroup.__init__(self, group.rank, group.size)  # type: ignore[call-arg]
        TorchCollectives.__init__(self, Lane(group, timeout.total_seconds()), group.rank, group.size)
        self._group, self._store = group, store
        self._name = self._description = ""
        self._subgroups: list[ProcessGroupRinglet] = []
        self._uses: Counter[tuple[object, ...]] = Counter()
        self._closed = self._alone_in_config = False
        if isinstance(group, Group):
            group._engine.at_exit = self._close

    def subgroup(
        self, name: str, ranks: list[int], store: Store, timeout: timedelta
    ) -> "ProcessGroupRinglet":
        # torch may use a name again once its group is destroyed.
        self._uses[name, *ranks] += 1
        group = self._group._subgroup(f"torch-{name}-{self._uses[name, *ranks]}", ranks)
        self._free_subgroups()
        self._subgroups.append(ProcessGroupRinglet(group, store, timeout))
        return self._subgroups[-1]

    def enqueue(self, kind: str, job: Callable[[Collectives], object], outputs: list[torch.Tensor]) -> Work:
        """Run `job`, which may make blocking calls on the ringlet group, in order with torch's calls."""
        return self._submit(kind, lambda: job(self._group), outputs, None)

    def send(self, tensors: list[torch.Tensor], dst: int, tag: int = 0) -> Work:
        return messages.transfer(self._group, "send", only("send", tensors), dst, tag, self._lane.limit)

    def recv(self, tensors: list[torch.Tensor], src: int | None, tag: int = 0) -> Work:
        return messages.transfer(self._group, "recv", only("recv", tensors), src, tag, self._lane.limit)

    def recv_anysource(self, tensors: list[torch.Tensor], tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    def set_timeout(self, timeout: timedelta) -> None:
        self._lane.limit = timeout.total_seconds()

    def shutdown(self) -> None:
        """Finish what was started, then leave."""
        self._close(False)

    def abort(self) -> None:
        self._close(True)

    def _close(self, hurry: bool) -> None:
        group, node = self._group, self._group._engine.node
        if self._closed or node.thread.forked:
            return
        self._closed = True
        patience = 0.0 if hurry else node.settings.timeout
        try:
            for subgroup in self._subgroups:
                subgroup._close(hurry)
            self._lane.drain(patience)
            group._turns.drain(timeout=patience)
        finally:
            self._lane.close()
            if isinstance(group, Group):
                group._close(hurry, finish=False)
            else:
                group._stop(0.0)
                node.post(group._admitted("destroy_process_group").membership.leave)

    def _free_subgroups(self) -> None:
        """A destroyed one keeps its links and buffers for as long as a member may want its last result."""
        for subgroup in [subgroup for subgroup in self._subgroups if subgroup._closed]:
            runner = subgroup._group._admitted("new_group")
            if runner.membership.ended:
                self._group._engine.retire(runner)
                self._subgroups.remove(subgroup)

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
        accelerator = torch.accelerator.current_accelerator()
        return [torch.device("cpu"), *([accelerator] if accelerator else [])]

    def _get_backend(self, device: torch.device) -> Any:
        """torch asks a backend what else it can do."""
        return SimpleNamespace(name=self.name, supports_splitting=False, supports_coalescing=False)

    def _start_coalescing(self, device: torch.device) -> NoReturn:
        raise unsupported("_coalescing_manager with a device. Leave `device` out")

    def split_group(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise unsupported("split_group. Use new_group")

    def merge_remote_group(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise unsupported("merge_remote_group")

    def _get_sequence_number_for_group(self) -> NoReturn:
        raise unsupported("sequence numbers")

    def _register_on_completion_hook(self, hook: object) -> NoReturn:
        raise unsupported("completion hooks")
