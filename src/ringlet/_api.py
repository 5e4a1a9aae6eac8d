"""`join`, and the `Group` that it returns."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from ringlet._checkpoints.checkpoints import Checkpoints
from ringlet._group.collectives import Collectives, dispatcher_of
from ringlet._group.dispatcher import Dispatcher
from ringlet._group.engine import Engine
from ringlet._launch import takeover
from ringlet._membership.view import Terms
from ringlet._node.formation import form
from ringlet._node.node import Node, NodeOptions
from ringlet._settings import Settings, whole
from ringlet._state.state import State
from ringlet._telemetry.stats import Metrics
from ringlet._topology.cluster import ClusterTopology
from ringlet._training.loop.agreement import Agreement
from ringlet._training.loop.loop import Loop, LoopSchedule, Step
from ringlet._training.loop.peers import LivePeers, close_predecessors
from ringlet._training.loop.phases import StepScope
from ringlet._training.loop.replica import LiveReplica, Store


class Group(Collectives):
    """The processes that `join` brought together. Use it in a `with` statement, or call `close`."""

    def __init__(self, engine: Engine) -> None:
        # Only `steps` can load state, so until then a newcomer is never in a view.
        super().__init__(Dispatcher(engine, engine.node.search().entered))
        self._peers = LivePeers(self._dispatcher)
        # The latest loop that saves checkpoints. An error outside `with step:` reaches it only from here.
        self._saving: Loop | None = None
        self._saving_thread = threading.current_thread()
        self._dispatcher.on_close(self._end_saving)
        engine.at_exit = self._dispatcher.close

    def __repr__(self) -> str:
        place = f"rank {self.rank} of {self.size}" if self.admitted else "not yet admitted"
        name = self._dispatcher.node.settings.name
        return f"<Group {name!r}, {'closed' if self._dispatcher.closed else place}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._dispatcher.close(error, finish=error is None)

    @property
    def admitted(self) -> bool:
        """False for a newcomer to a running elastic group, until `steps` admits it."""
        return self._dispatcher.admitted

    @property
    def topology(self) -> ClusterTopology:
        """The members, the links between them and the ring. Waits a few seconds at most for measurements."""
        self._dispatcher.engine.tracker.settle()
        return self._dispatcher.engine.topology()

    def steps(
        self,
        count: int,
        state: Mapping[str, Any] | None = None,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 100,
        drift_every: int | None = 100,
        save_frozen: bool = True,
    ) -> Iterator[Step]:
        """The training loop: yields steps until the group has completed `count`.

        `state` maps names to arrays, or to objects with `state_dict` and `load_state_dict`. All members start
        from the same state, and a newcomer receives it in place between two steps. With `checkpoint`, each
        member saves it in that directory every `checkpoint_every` steps and at the end, and a restarted group
        resumes from the newest that any member holds. `save_frozen=False` leaves frozen parameters out of the
        files. Every `drift_every` steps the members compare their states, and one that differs is repaired.

        Raises `MismatchError` if this process's state has another shape than the group's, `QuorumLost` if too
        few members remain, and `JoinTimeout` or `Evicted` if the group does not take this process in.
        """
        return iter(new_loop(self, count, state, checkpoint, checkpoint_every, drift_every, save_frozen))

    def metrics_snapshot(self) -> Metrics:
        return self._dispatcher.engine.stats.snapshot()

    def close(self) -> None:
        """Leave in good order: finish what was started, and stay until the others have the last result.

        Each of those waits is limited by `timeout`. No thread or socket is left. It may be called again,
        and from any thread. A blocking call that another thread is making raises `RingletError`.
        """
        self._dispatcher.close()

    def _end_saving(self, error: BaseException | None) -> None:
        if self._saving:
            self._saving.end(error, at_rest=threading.current_thread() is self._saving_thread)


def new_loop(
    group: Group,
    count: int,
    state: Mapping[str, Any] | None,
    checkpoint: str | os.PathLike[str] | None,
    checkpoint_every: int,
    drift_every: int | None,
    save_frozen: bool,
) -> Loop:
    count = whole("count", count, least=0)
    checkpoint_every = whole("checkpoint_every", checkpoint_every, least=1)
    drift_every = None if drift_every is None else whole("drift_every", drift_every, least=1)
    if not isinstance(save_frozen, bool):
        raise TypeError(f"save_frozen must be True or False, not {type(save_frozen).__name__}")
    group._end_saving(None)
    wrapped = State({} if state is None else state)
    checkpoints = None if checkpoint is None else Checkpoints(checkpoint, save_frozen=save_frozen)
    schedule = LoopSchedule(count, checkpoint_every if checkpoints else None, drift_every)
    return loop_on_store(group, wrapped, checkpoints, schedule)


def loop_on_store(
    group: Group, state: State, store: Store | Checkpoints | None, schedule: LoopSchedule
) -> Loop:
    loop = Loop(group._peers, LiveReplica(dispatcher_of(group).engine, state, store), schedule)
    group._saving, group._saving_thread = loop if store else None, threading.current_thread()
    return loop


def peers_of(group: Group) -> LivePeers:
    return group._peers


def copy_from_first(group: Group, state: Mapping[str, Any]) -> None:
    """Give every member rank 0's `state`, or the next one's if that is lost. Only what differs is sent."""
    dispatcher = dispatcher_of(group)
    runner, replica = dispatcher.runner("a copy"), LiveReplica(dispatcher.engine, State(state), None)
    agreement = Agreement(group._peers, replica, runner, StepScope(runner.membership))
    while not agreement.spread({member: member == runner.members[0] for member in runner.members}):
        pass


def form_group(
    settings: Settings,
    terms: Terms,
    prepare: Callable[[Node], object] = lambda _: None,
    options: NodeOptions | None = None,
) -> Group:
    """Start a node, and wait for its group. `prepare` is called in between, unless it runs alone."""
    alone = settings.size == 1 and not settings.elastic
    if settings.elastic:
        close_predecessors(settings.name)
    engine = Engine(settings, replace(options or NodeOptions(), offline=alone))
    try:
        if not alone:
            prepare(engine.node)
            takeover.record("joined")
        form(engine.node, terms, settings.timeout)
        return Group(engine)
    except BaseException:
        engine.close(hurry=True)
        raise


def join(
    name: str | None = None,
    *,
    size: int | None = None,
    elastic: bool | None = None,
    min_size: int | None = None,
    peers: str | Sequence[str] | None = None,
    interface: str | Sequence[str] | None = None,
    open: bool | None = None,
    encrypt: bool | None = None,
    timeout: float | None = None,
    silence_timeout: float | None = None,
    stall_timeout: float | None = None,
    on_quorum_loss: Literal["wait", "fork"] | None = None,
    trust_refusals: bool | None = None,
    primary: bool | None = None,
) -> Group:
    """Find the other processes with the same `name` and cluster key, and return once the group has formed.

    A keyword that is left out is read from its variable, such as RINGLET_SIZE, and otherwise has the default
    given here. Raises `JoinTimeout`, saying who was found and what to try: it never starts alone unasked.

    Args:
        name: Keeps jobs apart. Default "default".
        size: Members to start with: exact in a fixed group, a minimum in an elastic one. By default at least
            two, and all who appear within a second of each other. 1 runs alone.
        elastic: Carry on without a lost member, and admit newcomers. By default a loss raises `PeerLost`.
        min_size: An elastic group below this pauses at the next step. Default 1.
        peers: "host" or "host:port" strings to dial as well. One reachable member leads to the rest.
        interface: Interface names or addresses to use. Loopback keeps all traffic on this machine.
        open: Use the public key instead of the cluster key, so that anyone on the network may join.
        encrypt: False sends tensor data in clear, if every member asks for that.
        timeout: Seconds to wait for the group to form. Default 60.
        silence_timeout: Seconds before an unreachable host is reported and, if elastic, evicted. Default 10.
        stall_timeout: Seconds before waiting for a stopped process, or for a silent host that cannot be
            evicted, raises. Default 600.
        on_quorum_loss: "fork" lets a minority of an elastic group go on by itself. Default "wait".
        trust_refusals: False stops taking a refused connection as proof of death, for networks whose
            firewalls reject with resets. A crash then looks like silence.
        primary: Pass True on one machine, where you sit. It is rank 0 while present, and its half of an
            elastic group goes on after an even split.
    """
    settings = Settings.resolve(**locals())
    return form_group(settings, settings.terms())
