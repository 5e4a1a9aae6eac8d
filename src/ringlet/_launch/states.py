"""What launchers know of each other. Each sends its whole state on every change and every new link."""

from typing import Annotated

import msgspec
from msgspec import Meta

from ringlet._network.transport.mesh import Topic
from ringlet._network.transport.node_info import Ips, Port
from ringlet._node.node import News, Node, PeerChange
from ringlet._wire import Packed

MAX_PROCESSES = 256

Ports = Annotated[tuple[Port, ...], Meta(min_length=2, max_length=MAX_PROCESSES + 1)]


class Resources(Packed, frozen=True):
    """What a launcher brings to a launch."""

    # Free ports: one for torch's store, then one for each process.
    ports: Ports
    accelerated: bool
    # The most launchers that it wants in the launch.
    most: Annotated[int, Meta(ge=1)]
    # As `sys.platform` names it.
    system: str = ""
    # `--backend` and `--compression`, as they would be typed. Empty leaves the commands their own engines.
    backend: str = ""

    @property
    def processes(self) -> int:
        return len(self.ports) - 1


class LaunchResult(Packed, frozen=True):
    """How a launcher's commands ended."""

    status: Annotated[int, Meta(ge=0, le=255)]
    # A sentence that names the machine where the trouble began.
    reason: str = ""
    # Whether the job is over, whatever restarts are left.
    final: bool = False


class LauncherState(Packed, frozen=True):
    """One launcher's progress through a launch. `resources` to `result` are set in their order."""

    # The id of the group that it was last in, and whether it still is.
    launch: str = ""
    present: bool = False
    resources: Resources | None = None
    # For each other member, the addresses at which it answered, the best first.
    reached: dict[str, Ips] | None = None
    # Set once its ports are released, so that nobody dials the sockets that only held them.
    ready: bool | None = None
    result: LaunchResult | None = None
    # Set with `reached`: whether the first launcher's first port, that of torch's store, answered.
    reaches_store: bool = True


class StateTable:
    """The latest state of every launcher, this one included. Any thread may read it under the node's lock."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.latest = {node.id: LauncherState()}
        node.mesh.subscribe(Topic.USER, LauncherState, self._received)
        node.listeners.append(self._note)

    def publish(self, **changes: object) -> None:
        node = self._node

        def publish() -> None:
            state = self.latest[node.id] = msgspec.structs.replace(self.latest[node.id], **changes)
            node.mesh.send(node.mesh.peers, Topic.USER, state)

        node.call(publish)

    def of(self, member: str, launch: str) -> LauncherState:
        """The member's state, or a blank one if that is about another launch."""
        state = self.latest.get(member)
        return state if state and state.launch == launch else LauncherState()

    def linked(self) -> dict[str, LauncherState]:
        """The states of the other launchers that can be heard now."""
        connected = self._node.connected()
        return {member: state for member, state in self.latest.items() if member in connected}

    def _received(self, member: str, state: LauncherState) -> None:
        self._node.event(self.latest.__setitem__, member, state)

    def _note(self, news: News) -> None:
        if isinstance(news, PeerChange) and news.kind == "connected":
            self._node.mesh.send([news.peer.tag], Topic.USER, self.latest[self._node.id])
