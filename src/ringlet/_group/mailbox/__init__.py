"""`send` and `recv`: acknowledged sequences between two members, outside the order of the collectives.

A message is numbered. If its connection breaks, a new one carries on from where the last got to. It waits at
the receiver until a `Receive` claims it.
"""

from ringlet._group.mailbox.mailbox import Mailbox
from ringlet._group.mailbox.protocol import Receive, Send

__all__ = ["Mailbox", "Receive", "Send"]
