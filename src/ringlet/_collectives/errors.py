"""How a run ends badly. The group layer turns these into retries or public errors."""

from collections.abc import Sequence


class LinkBroken(Exception):
    """The link to `rank` closed, or carried something other than the record that the plan expects."""

    def __init__(self, rank: int, reason: str) -> None:
        super().__init__(f"the link to rank {rank} broke: {reason}")
        self.rank = rank
        self.reason = reason


class SignatureDiffers(Exception):
    """An authentic record shows that `rank` is making another call."""

    def __init__(self, rank: int) -> None:
        super().__init__(f"rank {rank} is making another call")
        self.rank = rank


class Missing(Exception):
    """The operation cannot be done without `members`, who have gone. Every member raises it."""

    def __init__(self, members: Sequence[str]) -> None:
        super().__init__(f"the operation needs {', '.join(members) or 'the members that it began with'}")
        self.members = tuple(members)
