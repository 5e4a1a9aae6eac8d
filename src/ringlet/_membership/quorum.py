"""Who may decide the next view."""

from collections.abc import Collection


def is_quorum(members: Collection[str], voters: Collection[str], dead: Collection[str]) -> bool:
    """More than half of `members`, or exactly half when the whole other half is proven dead.

    A half always meets a majority. Two disjoint halves cannot both qualify, since the proposer of each
    would have to be alive after the other had died. The dead stay in the denominator: without them,
    both sides of a partition could count a majority.
    """
    others = [member for member in members if member not in voters]
    if 2 * len(others) == len(members):
        return all(member in dead for member in others)
    return 2 * len(others) < len(members)
