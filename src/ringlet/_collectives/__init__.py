"""The data plane: plans that say who sends which segment when, and the executors that run them."""

from ringlet._collectives.all_gather import AllGather
from ringlet._collectives.all_reduce import AllReduce
from ringlet._collectives.all_to_all import AllToAll, AllToAllBytes
from ringlet._collectives.barrier import Barrier
from ringlet._collectives.broadcast import Broadcast
from ringlet._collectives.communicator import Communicator, executor_name
from ringlet._collectives.errors import LinkBroken, Missing, SignatureDiffers
from ringlet._collectives.operation import Operation
from ringlet._collectives.reduce import Reduce
from ringlet._collectives.reduce_scatter import ReduceScatter
from ringlet._collectives.workspace import Workspace

__all__ = [
    "AllGather",
    "AllReduce",
    "AllToAll",
    "AllToAllBytes",
    "Barrier",
    "Broadcast",
    "Communicator",
    "LinkBroken",
    "Missing",
    "Operation",
    "Reduce",
    "ReduceScatter",
    "SignatureDiffers",
    "Workspace",
    "executor_name",
]
