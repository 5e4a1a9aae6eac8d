"""A change to the wire fails here unless it comes with a new protocol version. A rename does not."""

import msgspec
import numpy as np
import pytest

from ringlet._collectives import AllReduce, LinkBroken
from ringlet._collectives.plan import SEGMENT, Place
from ringlet._membership import messages as membership
from ringlet._wire import Count, Packed
from tests.collectives.harness import Cluster
from tests.wire import golden


@pytest.mark.parametrize("part", golden.PARTS)
def test_the_wire_is_as_recorded(part):
    if not golden.stored(part):
        pytest.fail(f"{golden.FOLDER} has no {part}: run `python -m tests.wire`", pytrace=False)
    if changes := golden.differences(golden.stored(part), golden.captured(part)):
        pytest.fail("\n".join([*changes, "", golden.ADVICE]), pytrace=False)


OFFER = [("group", str), ("done", Count), ("step", Count)]


@pytest.mark.parametrize(
    ("name", "fields", "tag", "same"),
    [
        ("Invitation", [("party", str), ("last", Count), ("round", Count)], 5, True),
        ("Offer", [*OFFER[:2], ("round", Count)], 5, True),
        ("Offer", OFFER, 50, False),
        ("Invitation", OFFER, 50, False),
        ("Offer", [OFFER[0], OFFER[2], OFFER[1]], 5, False),
        ("Offer", [*OFFER, ("more", bool, False)], 5, False),
        ("Offer", [*OFFER[:2], ("step", int)], 5, False),
    ],
)
def test_only_renames_pass(monkeypatch, name, fields, tag, same):
    before = golden.captured("messages")
    edited = msgspec.defstruct(
        name, fields, bases=(Packed,), module=membership.__name__, frozen=True, tag=tag
    )
    monkeypatch.setattr(membership, "Offer", edited)
    assert (not golden.differences(before, golden.captured("messages"))) == same


def test_a_new_message_is_found(monkeypatch):
    before = golden.captured("messages")
    added = msgspec.defstruct("Hint", [], bases=(Packed,), module=membership.__name__, frozen=True, tag=50)
    monkeypatch.setattr(membership, "Hint", added, raising=False)
    assert golden.differences(before, golden.captured("messages")) == ["new: membership.Hint = 9132"]


def test_records_state_their_length_so_another_segment_size_gives_no_result():
    arrays = [[np.ones(SEGMENT // 2, np.float32)] for _ in range(2)]
    with Cluster(2) as cluster, pytest.raises(LinkBroken, match="wrong length"):
        cluster.comms[1].place = Place(1, (0, 1), SEGMENT // 2)
        cluster.run([AllReduce(x, x, ("",), "sum") for x in arrays])
