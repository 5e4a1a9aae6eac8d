"""What members tell each other when they meet, and the newest weights that they have between them."""

import logging
from collections import defaultdict
from collections.abc import Collection

from ringlet._pipeline.planning.estimate import Machine
from ringlet._pipeline.progress import INITIAL, Position, Progress, Version
from ringlet._wire import Count, Packed

log = logging.getLogger("ringlet")

Holding = tuple[Version, list[Count]]


class Inventory(Packed, frozen=True):
    identity: dict[str, str]
    machine: Machine
    #: Bits a second from each other member.
    links: dict[str, Count]
    #: Whether it has been in every attempt since its last inventory, and the steps and position that it knows
    #: of. None if it has no progress.
    standing: tuple[bool, Count, Position] | None
    #: The units in its memory, and on its disk.
    live: Holding | None
    stored: list[Holding]


def newest_whole(
    inventories: Collection[Inventory], units: Collection[int], progress: Progress | None
) -> Version:
    """A run that is under way ignores what other runs left in a folder, as their settings may differ."""
    held: defaultdict[Version, set[int]] = defaultdict(set)
    for inventory in inventories:
        for version, some in filter(None, (inventory.live, *inventory.stored)):
            own = progress and version.run == progress.run and version.step <= len(progress.losses)
            if progress is None or own or version == progress.origin:
                held[version].update(some)
    newest = max((version for version, some in held.items() if some.issuperset(units)), default=INITIAL)
    if progress is None and (partial := max(held, default=INITIAL)).step > newest.step:
        log.log(
            logging.INFO if newest.step else logging.WARNING,
            "these machines have only a part of step %d, so the run goes on from step %d",
            partial.step,
            newest.step,
        )
    return newest
