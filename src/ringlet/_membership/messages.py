"""What members say to each other on control links. A link keeps their order, and may lose its tail."""

from typing import Annotated

from msgspec import Meta

from ringlet._membership.view import Call, Members, Terms, View
from ringlet._wire import Count, Packed

Ballot = tuple[Count, str]
NO_BALLOT: Ballot = (0, "")


class Status(Packed, frozen=True, tag=1):
    """Where a node stands. Sent on every new link, and again when it changes."""

    # None while the node is not looking for a group.
    terms: Terms | None = None
    # The group that it is in. Fellow members are sent no member list. Outside one, `epoch` is its last.
    group: str = ""
    epoch: Count = 0
    members: Members = ()
    # The step that the group is parked before, while it is.
    parked: Count | None = None
    # Names the shape of the training state, once the loop has begun.
    schema: str = ""
    # The group that it is founding, and with whom. That id goes into variables and the names of files.
    founding: Annotated[str, Meta(pattern=r"^[0-9A-Za-z]{0,32}\Z")] = ""
    invited: Members = ()
    # The running group that it is ready to load state from.
    wants: str = ""
    # It will found no group: it has trained, or it has found one that runs.
    candidate: bool = False


class Ping(Packed, frozen=True, tag=2):
    pass


class Pong(Packed, frozen=True, tag=3):
    pass


class Pledge(Packed, frozen=True, tag=4):
    """To a founder: I will join this group and no other. With `missing`: not yet, I cannot reach these."""

    group: str
    missing: Members = ()


class Offer(Packed, frozen=True, tag=5):
    """To a candidate: the group is parked after operation `done`, so fetch its state from me."""

    group: str
    done: Count
    step: Count


class Decided(Packed, frozen=True, tag=6):
    view: View


class Behind(Packed, frozen=True, tag=7):
    """You named an epoch of this group that I do not know: send me the view."""

    group: str


class GroupMessage(Packed, frozen=True):
    """True in whichever epoch it arrives."""

    group: str


class Ready(GroupMessage, frozen=True, tag=8):
    """From a candidate: I hold the state as of operation `done`, and have links to `reach`."""

    done: Count
    reach: tuple[str, ...]
    encrypt: bool
    primary: bool = False
    stand_in: bool = False


class Loading(GroupMessage, frozen=True, tag=20):
    """From a candidate: I am still taking the state. With `refusal`: it does not fit me, so I give up."""

    refusal: str = ""


class Leave(GroupMessage, frozen=True, tag=9):
    """I enter no operation after `done`. Tell me when you need nothing more from me."""

    done: Count


class LeaveOk(GroupMessage, frozen=True, tag=10):
    pass


class Broken(GroupMessage, frozen=True, tag=11):
    """This fixed group has lost a member."""

    reason: str


class EpochMessage(GroupMessage, frozen=True):
    """Acted on only in the epoch that it names."""

    epoch: Count


class Absent(EpochMessage, frozen=True, tag=12):
    """This view lists me, but I will never vote in it. As good as proof of my death."""


class Parked(EpochMessage, frozen=True, tag=13):
    pass


class Freeze(EpochMessage, frozen=True, tag=14):
    # The members that the sender has proof are dead.
    dead: Members = ()
    mismatch: bool = False


class Prepare(EpochMessage, frozen=True, tag=15):
    ballot: Ballot
    mismatch: bool = False


class Report(Packed, frozen=True):
    """A frozen member's part in the next view."""

    done: Count
    pending: Call | None = None
    parked: bool = False
    leaving: bool = False
    # It is parked, and has heard of a group that is further on.
    yielding: bool = False
    encrypt: bool = True
    # The members that it cannot exchange data with.
    bad: Members = ()
    # As in its terms.
    primary: bool = False
    stand_in: bool = False


class Promise(EpochMessage, frozen=True, tag=16):
    ballot: Ballot
    report: Report
    accepted: tuple[Ballot, View] | None = None


class Accept(EpochMessage, frozen=True, tag=17):
    ballot: Ballot
    view: View


class Accepted(EpochMessage, frozen=True, tag=18):
    ballot: Ballot


class Nack(EpochMessage, frozen=True, tag=19):
    promised: Ballot


_Outside = Status | Ping | Pong | Pledge | Offer | Decided | Behind
_InGroup = Ready | Loading | Leave | LeaveOk | Broken
_InEpoch = Absent | Parked | Freeze | Prepare | Promise | Accept | Accepted | Nack
Message = _Outside | _InGroup | _InEpoch
