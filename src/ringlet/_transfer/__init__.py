"""Moving named entries between nodes: a training state, a stage's layers, a model's weights.

The receiver asks for what it lacks and checks it by digest, so a transfer can resume, from any donor.
"""

from ringlet._transfer.download import Download
from ringlet._transfer.entry import Entry, entry_digest
from ringlet._transfer.server import TransferServer
from ringlet._transfer.spool import Spool

__all__ = ["Download", "Entry", "Spool", "TransferServer", "entry_digest"]
