"""What a group has done so far. Written by the thread that runs operations, read by any."""

from dataclasses import dataclass


@dataclass(slots=True)
class Stats:
    operations: int = 0
    # The size of the arrays that were passed in.
    input_bytes: int = 0
    seconds: float = 0.0
    retries: int = 0
    repairs: int = 0
    view_changes: int = 0
    # Of the epochs that are over. The running epoch's wire has its own counts.
    sent_bytes: int = 0
    received_bytes: int = 0
    waited_seconds: float = 0.0
