"""What members say to each other on control links. A link keeps their order, and may lose its tail."""

from msgspec import Struct

from ringlet._membership.view import Call, Count, Members, Terms, View

Ballot = tuple[int, str]
NO_BALLOT: Ballot = (0, "")


class _Message(Struct, frozen=True, tag=True):
    pass


class Status(_Message, frozen=True):
    """Where a node stands. Sent on every new link, and again when it changes."""

    # None while the node is not looking for a group.
    terms: Terms | None = None
    # The group that it is in. Fellow members are sent no member list.
    group: str = ""
    epoch: Count = 0
    members: Members = ()
    # The step that the group is parked before, while it is.
    parked: Count | None = None
    # Names the shape of the training state, once the loop has begun.
    schema: str = ""
    # The group that it is founding, and with whom.
    founding: str = ""
    invited: Members = ()
    # The running group that it is ready to load state from.
    wants: str = ""
    # It will found no group: it has trained, or it has found one that runs.
    candidate: bool = False


class Ping(_Message, frozen=True):
    pass


class Pong(_Message, frozen=True):
    pass


class Pledge(_Message, frozen=True):
    """To a founder: I will join this group and no other. With `missing`: not yet, I cannot reach these."""

    group: str
    missing: Members = ()


class Offer(_Message, frozen=True):
    """To a candidate: the group is parked after operation `done`, so fetch its state from me."""

    group: str
    done: Count
    step: Count


class Decided(_Message, frozen=True):
    view: View


class Behind(_Message, frozen=True):
    """You named an epoch of this group that I do not know: send me the view."""

    group: str


class GroupMessage(_Message, frozen=True):
    """True in whichever epoch it arrives."""

    group: str


class Ready(GroupMessage, frozen=True):
    """From a candidate: I hold the state as of operation `done`, and have links to `reach`."""

    done: Count
    reach: tuple[str, ...]
    encrypt: bool


class Leave(GroupMessage, frozen=True):
    """I enter no operation after `done`. Tell me when you need nothing more from me."""

    done: Count


class LeaveOk(GroupMessage, frozen=True):
    pass


class Broken(GroupMessage, frozen=True):
    """This fixed group has lost a member."""

    reason: str


class EpochMessage(GroupMessage, frozen=True):
    """Acted on only in the epoch that it names."""

    epoch: Count


class Absent(EpochMessage, frozen=True):
    """This view lists me, but I will never vote in it. As good as proof of my death."""


class Parked(EpochMessage, frozen=True):
    pass


class Freeze(EpochMessage, frozen=True):
    # The members that the sender has proof are dead.
    dead: Members = ()
    mismatch: bool = False


class Prepare(EpochMessage, frozen=True):
    ballot: Ballot
    mismatch: bool = False


class Report(Struct, frozen=True):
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


class Promise(EpochMessage, frozen=True):
    ballot: Ballot
    report: Report
    accepted: tuple[Ballot, View] | None = None


class Accept(EpochMessage, frozen=True):
    ballot: Ballot
    view: View


class Accepted(EpochMessage, frozen=True):
    ballot: Ballot


class Nack(EpochMessage, frozen=True):
    promised: Ballot


Message = (
    Status
    | Ping
    | Pong
    | Pledge
    | Offer
    | Decided
    | Behind
    | Ready
    | Leave
    | LeaveOk
    | Broken
    | Absent
    | Parked
    | Freeze
    | Prepare
    | Promise
    | Accept
    | Accepted
    | Nack
)
