"""Who takes part in a launch, and where."""

from dataclasses import dataclass

from ringlet._launch.states import Resources


@dataclass(frozen=True)
class Machine:
    """One launcher of a launch."""

    member: str
    name: str
    # The address that every launcher reaches it at, as this machine spells it.
    host: str
    resources: Resources
    reaches_store: bool = True


@dataclass(frozen=True)
class World:
    """The machines of one launch, in rank order. Launchers differ only in `rank` and `interface`."""

    id: str
    machines: tuple[Machine, ...]
    rank: int
    # The interface that has this launcher's address.
    interface: str

    @property
    def own(self) -> Machine:
        return self.machines[self.rank]

    @property
    def others(self) -> tuple[str, ...]:
        return tuple(machine.member for machine in self.machines if machine is not self.own)

    @property
    def master(self) -> tuple[str, int]:
        """Where torch's store is."""
        return self.machines[0].host, self.machines[0].resources.ports[0]

    @property
    def world_size(self) -> int:
        return sum(machine.resources.processes for machine in self.machines)

    @property
    def first_rank(self) -> int:
        """The rank of this launcher's first process."""
        return sum(machine.resources.processes for machine in self.machines[: self.rank])
