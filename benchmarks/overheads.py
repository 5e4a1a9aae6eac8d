"""What ringlet's conveniences cost, each against a plain float32 all-reduce between the same two hosts."""

import click

from benchmarks import harness
from benchmarks.race import Race
from ringlet._cli.workload import format_bytes

_LARGE = 25 << 20
_PLAIN = ("ringlet", "float32")
_ELASTIC = ("ringlet-elastic", "float32")
_DICT = ("ringlet-dict", "float32")
_BFLOAT16 = ("ringlet", "bfloat16")
_BESIDE_PYTHON = ("ringlet-beside-python", "float32")
_LABELS = {
    _PLAIN: "blocking",
    _ELASTIC: "elastic group",
    _DICT: "dict of 1,000 arrays",
    _BFLOAT16: "bfloat16, as many bytes",
    _BESIDE_PYTHON: "non-blocking, beside busy Python",
}


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(min=2), default=15, show_default=True)
@click.option(
    "--pin/--no-pin", default=None, help="One core for each host. Default: as suits each contender."
)
def main(rounds, pin):
    harness.enter_private_network()
    with Race(list(dict.fromkeys(name for name, _ in _LABELS)), 2, pin=pin) as race:
        rows = []
        for size, entries in {1 << 10: [_ELASTIC], _LARGE: [_ELASTIC, _DICT, _BFLOAT16]}.items():
            timings = race.run(size, [_PLAIN, *entries], rounds)
            plain = timings.pop(_PLAIN)
            for entry, timing in timings.items():
                ratio = f"{timing.median / plain.median:.2f}x"
                rows.append([_LABELS[entry], format_bytes(size), timing, plain, ratio])
        header = ["", "size", "ms", "plain, ms", "time against plain"]
        harness.print_table(f"Two hosts, unshaped; {harness.machine()}", header, rows)

        race.shape("1gbit")
        rows = [
            [_LABELS[entry], timing, f"{_LARGE * 8 / timing.median / 1e9:.0%}"]
            for entry, timing in race.run(_LARGE, [_PLAIN, _BESIDE_PYTHON], rounds).items()
        ]
        harness.print_table("25 MiB at 1 Gbit/s", ["", "ms", "share of the link"], rows)


if __name__ == "__main__":
    main()
