"""A network namespace that has no name and lives as long as the process that holds it."""

import subprocess
from pathlib import Path

from lab.nursery import Nursery

# Duplicate address detection would keep each IPv6 address unusable for a second or two.
_HOLDER = """
set -e
hostname "$1"
mount --bind "$2" /etc/hosts
mount -t sysfs sysfs /sys 2>/dev/null || true
echo 0 > /proc/sys/net/ipv6/conf/all/accept_dad
echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad
ip link set lo up
echo ready
read _
"""


class Namespace:
    """Has its own interfaces, host name, /etc/hosts and /sys/class/net."""

    def __init__(self, nursery: Nursery, name: str, directory: Path):
        self.name = name
        self.directory = directory
        directory.mkdir()
        self._hosts_file = directory / "hosts"
        self._hosts_file.write_text("127.0.0.1 localhost\n::1 localhost\n")
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", _HOLDER, "sh", name, self._hosts_file],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=nursery.process_group,
        )
        self.pid = self._holder.pid
        if (said := self._holder.stdout.readline()) != b"ready\n":
            self.close()
            raise RuntimeError(f"could not make a namespace for {name}: {said.decode().strip()}")
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", f"--wd={directory}"]

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def run(self, *command, input: str = "") -> str:
        """Run a short command here and return what it printed. Raises if it fails."""
        words = [str(word) for word in command]
        done = subprocess.run([*self.enter, *words], input=input, capture_output=True, text=True, timeout=30)
        if done.returncode != 0:
            raise RuntimeError(f"`{' '.join(words)}` failed on {self.name}: {done.stderr}{input}")
        return done.stdout

    def ip(self, *lines: str) -> None:
        self.run("ip", "-batch", "-", input="\n".join(lines) + "\n")

    def nft(self, script: str) -> None:
        self.run("nft", "-f", "-", input=script + "\n")

    def replace_table(self, table: str, body: str = "") -> None:
        """Replace an nftables table, such as `inet filter`, in one step. No body removes it."""
        self.nft(f"table {table}\ndelete table {table}\n" + (f"table {table} {{\n{body}\n}}" if body else ""))

    def sysctl(self, name: str, value) -> None:
        self.run("tee", "/proc/sys/" + name.replace(".", "/"), input=str(value))

    def resolve(self, name: str, address: str) -> None:
        """Make `name` resolve to `address` here."""
        with self._hosts_file.open("a") as hosts:
            hosts.write(f"{address} {name}\n")

    def close(self) -> None:
        self._holder.kill()
        self._holder.wait(30)
        self._holder.stdin.close()
        self._holder.stdout.close()
