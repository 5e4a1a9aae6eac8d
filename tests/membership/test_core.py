"""One core, fed by hand with orders of events that a whole simulated cluster seldom produces."""

from random import Random

import msgspec
import pytest

from ringlet._membership.actions import Send
from ringlet._membership.core import Core
from ringlet._membership.messages import Absent, Behind, Decided, Nack, Offer, Prepare, Promise, Status
from ringlet._membership.view import Terms, View

TERMS = Terms(elastic=True)


def seeker(peers):
    core = Core("m", silence=10, stall=600, random=Random(0))
    core.schema = "model"
    core.seek(TERMS)
    for peer in peers:
        core.link_up(peer)
    core.settle()
    return core


def tell(core, sender, message):
    """What the core sends in answer, as (peer, message)."""
    core.receive(sender, message)
    return [(peer, a.message) for a in core.settle() if isinstance(a, Send) for peer in a.peers]


def member(peers):
    core, members = seeker(peers), (*peers, "m")
    tell(core, peers[0], Status(TERMS, founding="g", invited=members))
    tell(core, peers[0], Decided(View.first("g", members, True)))
    return core


def load(core, donor, offer):
    tell(core, donor, Status(TERMS, offer.group, 0, (donor,), offer.step, "model"))
    tell(core, donor, offer)
    assert core.candidacy.take_offer() == (donor, offer)
    core.candidacy.load(offer)


def test_an_operation_that_finishes_while_all_is_calm_is_completed_by_the_next_event():
    core = member("ab")
    group = core.membership
    assert not group.calm and group.complete(1, 0) and group.calm
    group.finished = 2
    # The event comes before the runner has looked at `calm`, so it asks, and must not be told to try again.
    core.tick(0)
    group.freeze()
    assert (group.done, group.calm) == (2, False) and group.complete(2, 0)


def test_an_operation_that_finishes_after_an_event_needs_a_decision():
    core = member("ab")
    group = core.membership
    assert group.complete(1, 0)
    core.tick(0)
    group.freeze()
    group.finished = 2
    core.tick(0)
    assert not group.calm and not group.complete(2, 0) and group.done == 1


def test_a_promise_waits_for_a_link_to_be_given_up_and_an_outbid_proposer_is_told():
    core = member("abc")
    core.link_down("c")
    core.settle()
    assert tell(core, "a", Prepare("g", 0, (1, "a"))) == []
    assert tell(core, "b", Prepare("g", 0, (1, "b"))) == [("a", Nack("g", 0, (1, "b")))]
    core.tick(10)
    promises = [a for a in core.settle() if isinstance(a, Send) and isinstance(a.message, Promise)]
    assert (promises[0].peers, promises[0].message.report.bad) == (("b",), ("c",))


def test_a_link_that_returns_just_in_time_shields_one_that_the_same_cut_has_timed_out():
    core = member("abc")
    core.link_down("b", 1)
    core.link_down("c", 3)
    core.tick(8)
    core.link_up("b")
    core.settle()
    assert not any(isinstance(message, Promise) for _, message in tell(core, "a", Prepare("g", 0, (1, "a"))))
    core.link_up("c")
    (promise,) = [a.message for a in core.settle() if isinstance(a, Send) and isinstance(a.message, Promise)]
    assert promise.report.bad == ()


def test_a_member_that_shows_a_later_epoch_is_asked_for_the_view():
    assert tell(member("ab"), "a", Status(TERMS, "g", 1, ("a", "b"))) == [("a", Behind("g"))]


def test_a_node_never_enters_a_view_that_it_has_called_itself_absent_from():
    core = seeker("a")
    view = View("g", 1, ("a", "m"), (7, 7), (0, 1), release=True, joined=("m",))
    assert ("a", Absent("g", 1)) in tell(core, "a", Decided(view))
    load(core, "a", Offer("g", 7, 3))
    tell(core, "a", Decided(view))
    assert core.membership is None


def test_a_ready_candidate_takes_no_other_groups_state_while_its_own_is_parked_for_it():
    core = seeker("ab")
    load(core, "a", Offer("g", 7, 3))
    tell(core, "b", Status(TERMS, "h", 0, ("b",), 9, "model"))
    tell(core, "b", Offer("h", 20, 9))
    assert core.candidacy.take_offer() is None
    tell(core, "a", Decided(View("g", 1, ("a", "m"), (7, 7), (0, 1), release=True, joined=("m",))))
    assert core.first_step == 3


def test_a_pledged_node_asks_again_for_a_view_that_a_broken_link_swallowed():
    core = seeker("ab")
    tell(core, "a", Status(TERMS, founding="g", invited=("a", "b", "m")))
    formed = Status(TERMS, "g", 1, ("a", "b"))
    assert ("b", Behind("g")) in tell(core, "b", formed)
    core.link_down("b")
    core.link_up("b")
    assert ("b", Behind("g")) in tell(core, "b", formed)


@pytest.mark.parametrize("group", ["x/../../y", "x\n", "x\0", "x" * 100])
def test_a_founder_cannot_name_a_group_so_as_to_reach_a_path_or_a_terminal(group):
    """A launcher gives the group's id to its commands, which put it in the names of files."""
    with pytest.raises(msgspec.ValidationError):
        msgspec.msgpack.decode(msgspec.msgpack.encode(Status(TERMS, founding=group)), type=Status)
