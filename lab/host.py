"""A host, its interfaces, and the faults that can befall them."""

import re
from pathlib import Path

from lab.namespace import Namespace
from lab.nursery import Nursery
from lab.process import Process


def bits_per_second(rate: str) -> float:
    """Read a rate such as `100mbit` or `1gbit`."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmg])bit", rate.lower())):
        raise ValueError(f"{rate!r} is not a rate such as 100mbit or 1gbit")
    return float(match[1]) * {"k": 1e3, "m": 1e6, "g": 1e9}[match[2]]


class Interface:
    """One end of a cable. `shape`, `cut` and `heal` act on the whole cable, in both directions."""

    def __init__(self, owner: Namespace, name: str, index: int):
        self.owner = owner
        self.name = name
        self.index = index
        self.mac = "02:00:00:" + index.to_bytes(3).hex(":")
        self.addresses: list[str] = []  # each with its prefix length
        self.far_end: Interface = self

    def __repr__(self) -> str:
        return f"<{self.name} of {self.owner.name}>"

    @property
    def address(self) -> str:
        """The first address, without its prefix length."""
        return self.addresses[0].partition("/")[0]

    @property
    def sent(self) -> int:
        """Bytes sent so far, headers included."""
        return self._counters()[8]

    @property
    def received(self) -> int:
        return self._counters()[0]

    def add_address(self, address: str) -> None:
        self.owner.ip(f"address add {address} dev {self.name}")
        self.addresses.append(address)

    def set_addresses(self, *addresses: str) -> None:
        """Replace all addresses, each given as in `10.1.0.9/24`."""
        added = [f"address add {address} dev {self.name}" for address in addresses]
        self.owner.ip(f"address flush dev {self.name}", *added)
        self.addresses = list(addresses)

    def shape(self, rate: str | None) -> None:
        """Limit the cable to a rate such as `100mbit`, or lift the limit."""
        if rate is None:
            queue, batch = ["pfifo", "limit", 10_000], 65536
        else:
            # A millisecond's worth: a larger burst would let whole messages through at memory speed.
            burst = max(int(bits_per_second(rate) / 8 / 1000), 4096)
            queue = ["tbf", "rate", rate, "burst", burst, "latency", "50ms"]
            # tbf cuts a batch of packets that exceeds its burst into single ones, each with a timer. That is
            # a network card's work, and at 100 Mbit/s it would take a fifth of the hosts' cores.
            batch = min(max(burst * 9 // 10, 4096), 65536)
        for end in (self, self.far_end):
            end.owner.run("ip", "link", "set", "dev", end.name, "gso_max_size", batch)
            end.owner.run("tc", "qdisc", "replace", "dev", end.name, "root", *queue)

    def cut(self) -> None:
        """Lose every frame. Both ends still see a carrier, and no sender gets an error."""
        for end in (self, self.far_end):
            hook = f'type filter hook ingress device "{end.name}" priority 0; policy drop;'
            end.owner.replace_table(f"netdev cut{end.index}", f"chain cut {{ {hook} }}")

    def heal(self) -> None:
        for end in (self, self.far_end):
            end.owner.replace_table(f"netdev cut{end.index}")

    def down(self) -> None:
        """Pull the plug, so that both ends see the carrier go."""
        self.owner.ip(f"link set {self.name} down")

    def up(self) -> None:
        # Linux forgets an interface's IPv6 addresses when it goes down.
        restored = [f"address replace {address} dev {self.name}" for address in self.addresses]
        self.owner.ip(f"link set {self.name} up", *restored)

    def _counters(self) -> list[int]:
        table = Path(f"/proc/{self.owner.pid}/net/dev").read_text()
        row = re.search(rf"^\s*{re.escape(self.name)}:(.*)$", table, re.MULTILINE)
        return [int(field) for field in row[1].split()]


class Host(Namespace):
    """A machine. `env` is given to its processes; `core`, if set, is the one core that they run on."""

    def __init__(self, nursery: Nursery, name: str, directory: Path, key: str | None, core: int | None):
        super().__init__(nursery, name, directory)
        self._nursery = nursery
        self.interfaces: list[Interface] = []
        self.core = core
        self.home = directory / "home"
        self.env = {"RINGLET_HOME": self.home, "RINGLET_KEY": key}

    @property
    def interface(self) -> Interface:
        """The first interface."""
        return self.interfaces[0]

    @property
    def address(self) -> str:
        return self.interface.address

    @property
    def prefix(self) -> list[str]:
        """What to put before a command to run it on this host."""
        return self.enter if self.core is None else [*self.enter, "taskset", "-c", str(self.core)]

    def start(self, target, /, *args, env: dict | None = None, **kwargs) -> Process:
        """Start a command (a list), or a top-level function with these JSON arguments."""
        env = self.env | (env or {})
        return self._nursery.spawn(target, args, kwargs, where=self.name, prefix=self.prefix, env=env)

    def cut(self) -> None:
        """Silently cut all of this host's cables."""
        for interface in self.interfaces:
            interface.cut()

    def heal(self) -> None:
        for interface in self.interfaces:
            interface.heal()

    def firewall(self, *rules: str, policy: str = "accept") -> None:
        """Replace the nftables rules for incoming packets, as in `firewall("udp dport 5353 drop")`."""
        lines = [f"type filter hook input priority 0; policy {policy};", 'iifname "lo" accept', *rules]
        self.replace_table("inet firewall", "chain input {\n" + "\n".join(lines) + "\n}")

    def reset_connections(self, port: int | None = None) -> int:
        """Reset the established TCP connections, or those with `port` at either end. Returns how many."""
        which = [] if port is None else [f"( sport = :{port} or dport = :{port} )"]
        return len(self.run("ss", "-K", "-Htn", "state", "established", *which).splitlines())

    def add_bridge(self, name: str, address: str) -> None:
        """Add an interface that leads nowhere, as Docker's `docker0` does."""
        self.ip(f"link add {name} type bridge", f"address add {address} dev {name}", f"link set {name} up")
