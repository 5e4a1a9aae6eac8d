"""The simulator's own test: each of these mistakes must break an invariant."""

from dataclasses import replace

import pytest
from msgspec import structs

from ringlet._collectives.forms import Reduction
from ringlet._collectives.plan import ALIGNMENT, INBOUND, RESULT, STAGING, Builder
from ringlet._group.runner import Runner
from ringlet._membership import election, membership
from ringlet._membership.boundary import Boundary
from ringlet._membership.candidacy import Candidacy
from ringlet._membership.core import Core
from ringlet._membership.departures import Departures
from ringlet._membership.liveness import Liveness
from ringlet._training.loop.agreement import Agreement
from ringlet._training.loop.phases import StepScope
from tests.simulator.data import plan_for
from tests.simulator.invariants import Violation
from tests.simulator.search import Setup, explore


def skip_the_freeze_check(patch):
    def complete(self, number, epoch):
        self.done = number
        return True

    patch.setattr(membership.Membership, "complete", complete)


def forget_what_was_finished_while_calm(patch):
    patch.setattr(membership.Membership, "catch_up", lambda self: setattr(self, "calm", False))


def write_partial_sums_into_the_result(patch):
    fold = Reduction.fold

    def leaky_fold(self, plan, start, stop, out, partial, merge):
        fold(self, plan, start, stop, out, partial, merge)
        if out >= STAGING:
            plan.copy(INBOUND, RESULT + start, out, stop - start)

    patch.setattr(Reduction, "fold", leaky_fold)


def gather_from_the_wrong_chunk(patch):
    """For three chunks of one cell each."""

    def shifted(transfer):
        def method(self, peer, operand, nbytes, *rest):
            if RESULT <= operand < STAGING:
                operand = RESULT + (operand - RESULT + ALIGNMENT) % (3 * ALIGNMENT)
            transfer(self, peer, operand, nbytes, *rest)

        return method

    patch.setattr(Builder, "send", shifted(Builder.send))
    patch.setattr(Builder, "receive", shifted(Builder.receive))


def ignore_accepted_views(patch):
    patch.setattr(election.Election, "_already_accepted", lambda self: None)


def trust_a_bare_reset(patch):
    patch.setattr(Core, "link_down", lambda self, peer, silent_for=0.0: self.died(peer, "was reset"))


def count_a_bare_half_as_a_quorum(patch):
    patch.setattr(membership, "is_quorum", lambda members, voters, *_: 2 * len(voters) >= len(members))


def go_on_after_any_death_of_the_primary(patch):
    patch.setattr(membership.Membership, "_gone_for_a_tie", membership.Membership.gone)


def admit_the_primary_at_the_last_rank(patch):
    say_ready = Candidacy._say_ready

    def as_any_member(self, offer):
        self._terms = structs.replace(self._terms, primary=False)
        say_ready(self, offer)

    patch.setattr(Candidacy, "_say_ready", as_any_member)


def suspect_a_stopped_process_as_soon_as_a_silent_host(patch):
    patch.setattr(Liveness, "suspected", lambda self, peer: self.quiet_for(peer) >= self.silence)


def give_way_to_any_parked_rival(patch):
    patch.setattr(Boundary, "_must_yield", lambda self, step, rivals: any(s.parked for s in rivals))


def leave_without_telling_anyone(patch):
    patch.setattr(Departures, "announce", lambda self, peers, group, done: None)


def claim_to_be_ready_without_the_state(patch):
    patch.setattr(Candidacy, "receive", lambda self, sender, offer: self.load(offer))


def act_on_messages_of_any_epoch(patch):
    def route(self, sender, message):
        if self.membership:
            self.membership.receive(sender, message)

    patch.setattr(Core, "_route", route)


def miscount_operations_after_joining(patch):
    init = Runner.__init__

    def from_zero(self, *arguments):
        init(self, *arguments)
        self._number = 0

    patch.setattr(Runner, "__init__", from_zero)


def start_from_ones_own_state(patch):
    patch.setattr(Agreement, "spread", lambda self, holds: True)


def leave_the_step_out_of_signatures(patch):
    def stamp(self, operation):
        operation.signature ^= self._phase

    patch.setattr(StepScope, "stamp", stamp)


# Each mistake, the faults whose placing finds it, and the invariant that it breaks.
BREAKAGES = [
    (skip_the_freeze_check, Setup("elastic", 3), ["reset"], 5),
    (forget_what_was_finished_while_calm, Setup("elastic", 3), ["reset"], 5),
    (write_partial_sums_into_the_result, Setup("elastic", 3), ["pause"], 6),
    (gather_from_the_wrong_chunk, Setup("elastic", 3), ["crash"], 3),
    (ignore_accepted_views, Setup("elastic", 3), ["reset", "crash"], 1),
    (trust_a_bare_reset, Setup("elastic", 2), ["reset"], 11),
    (count_a_bare_half_as_a_quorum, Setup("elastic", 2), ["isolate"], 1),
    (go_on_after_any_death_of_the_primary, Setup("primary", 2), ["isolate"], 1),
    (admit_the_primary_at_the_last_rank, Setup("primary joins", 2), [], 15),
    (suspect_a_stopped_process_as_soon_as_a_silent_host, Setup("elastic", 3), ["pause"], 11),
    (give_way_to_any_parked_rival, Setup("merge", 4), ["pause"], 10),
    (claim_to_be_ready_without_the_state, Setup("join", 2), [], 8),
    (act_on_messages_of_any_epoch, Setup("elastic", 3), ["reset"], 9),
    (miscount_operations_after_joining, Setup("join", 2), [], 6),
    (start_from_ones_own_state, Setup("found", 2), [], 14),
    (leave_without_telling_anyone, Setup("elastic", 2), [], 13),
    (leave_the_step_out_of_signatures, Setup("skip", 3), [], 16),
]


@pytest.fixture
def patch(monkeypatch):
    plan_for.cache_clear()
    yield monkeypatch
    plan_for.cache_clear()


@pytest.mark.parametrize(
    ("mistake", "setup", "kinds", "invariant"), BREAKAGES, ids=[b[0].__name__ for b in BREAKAGES]
)
def test_the_search_finds(patch, mistake, setup, kinds, invariant):
    mistake(patch)
    with pytest.raises(Violation) as caught:
        for seed in range(8):
            list(explore(replace(setup, seed=seed), *([kind] for kind in kinds)))
    assert caught.value.invariant == invariant
