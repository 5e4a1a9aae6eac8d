"""One node's place in one formed group: running, frozen, parked at a step boundary, or leaving."""

import math
from collections.abc import Callable, Collection

from msgspec.structs import replace

from ringlet._membership import messages
from ringlet._membership.actions import Ended, Ending, Installed, Warn
from ringlet._membership.context import Context
from ringlet._membership.departures import Departures
from ringlet._membership.election import Election, is_quorum
from ringlet._membership.liveness import REDIAL_TIME
from ringlet._membership.strikes import Strikes
from ringlet._membership.succession import LEFT, next_view
from ringlet._membership.view import SUBGROUP, Call, Cause, Removal, Terms, View
from ringlet._text import printable
from ringlet._wording import setting

# An election that takes longer than this pings the members that it waits for.
PROBE_AFTER = 1.0


class Membership:
    """Other packages see it as a `GroupHandle`."""

    def __init__(self, context: Context, terms: Terms, view: View) -> None:
        self._context = context
        self.terms = terms
        # The last operation completed. It never changes while frozen.
        self.done = view.done[view.members.index(context.me)]
        # The core has had no event since an operation was completed, so another needs no decision. The
        # runner then only notes it in `finished`, without the lock, and `catch_up` completes it.
        self.calm = False
        self.finished = self._caught_up = self.done
        self._pending: Callable[[bool], Call | None] = lambda detailed: None
        # Operations that failed because members made different calls, until the runner takes them.
        self._mismatches: dict[int, dict[str, str]] = {}
        self.ended: Ended | None = None

        # The step that this member waits before, and the view that ended its last wait.
        self.parked: int | None = None
        self.released = view
        # At the leader: whether the next operation should ask the members to park, and the members that
        # dropped out of this step and will want the state after it.
        self.pause_wanted = False
        self.skippers: set[str] = set()
        self.ready: dict[str, messages.Ready] = {}
        # When each candidate last said that it is taking the state.
        self.loading: dict[str, float] = {}

        self._departures = Departures(context)
        self._strikes = Strikes(context.liveness.silence, context.liveness.stall)
        # The peers that a warning has named, and whether their hosts still seemed to answer then.
        self._warned: dict[str, bool] = {}
        self._begin_epoch(view)

    @property
    def leaving(self) -> bool:
        return self._departures.leaving

    @property
    def leavers(self) -> dict[str, int]:
        """The members that announced their leave, each with its last operation."""
        return self._departures.leavers

    def _begin_epoch(self, view: View) -> None:
        self.view = view
        self.others = tuple(member for member in view.members if member != self._context.me)
        self._peers = frozenset(self.others)
        self.frozen = False
        self.mismatch_suspected = False
        # At the leader: it has heard of a group that is further on than this epoch's boundary.
        self.yielding = False
        # At the leader: the members that have parked.
        self.parked_members: set[str] = set()
        self._election: Election | None = None
        self._frozen_at = 0.0
        self._give_up_at = math.inf
        self._absent: set[str] = set()
        self._said_dead: set[str] = set()
        # This member has turned down a view that the primary's half may have decided without it.
        self._overruled = False
        self._context.actions.append(Installed(view))

    # What the application does.

    def report_calls_with(self, describe: Callable[[bool], Call | None]) -> None:
        """`describe(detailed)` gives the operation in progress, with its arrays if `detailed`."""
        self._pending = describe

    def is_running(self, view: View | None, number: int) -> bool:
        """Whether operation `number` can go on in `view`."""
        if view is not self.view or self.frozen or self._mismatches:
            return False
        return not (self._departures.leavers and self.leaver_before(number))

    def take_mismatch(self, number: int) -> dict[str, str] | None:
        """Each member's call, if a view has failed operation `number` because they differ."""
        return self._mismatches.pop(number, None)

    def leaver_before(self, number: int) -> str | None:
        """A member of a fixed group that has left without making operation `number`."""
        leavers = [] if self.terms.elastic else list(self.leavers.items())
        return next((member for member, done in leavers if done < number), None)

    def complete(self, number: int, epoch: int) -> bool:
        """Commit an operation whose result was made or fetched in `epoch`. False means try again."""
        if self.frozen or epoch != self.view.epoch:
            return number == self._caught_up
        self.done = number
        self._strikes.clear()
        self._departures.let_go(self.view.group, number)
        self.calm = not (self.leavers or self._mismatches)
        return True

    def catch_up(self) -> None:
        """Before any event.

        This clears `calm` and then reads `finished`, and the runner sets `finished` and then reads `calm`. So
        an operation is completed here, or else the runner calls `complete`, or both.
        """
        was_calm, self.calm = self.calm, False
        if was_calm and (number := self.finished) > self.done:
            self.done = self._caught_up = number

    def park(self, step: int) -> None:
        self.parked = step
        self._context.send(self.view.members[:1], messages.Parked(self.view.group, self.view.epoch))

    def unparked(self) -> list[str]:
        """At the leader: the members that have not parked."""
        return [member for member in self.others if member not in self.parked_members]

    def can_be_let_go(self) -> bool:
        """Whether a leave is still worth waiting for. Without a quorum nobody can vote on it."""
        return not self.ended and (not self.excused() or self.may_propose())

    def leave(self) -> None:
        if not self.leaving and not self.ended:
            self._departures.leaving = True
            self._departures.announce(self.others, self.view.group, self.done)

    def compare_call(self, epoch: int, theirs: Call) -> bool:
        """Another member is waiting in `theirs`. Returns whether this one has entered that operation too."""
        own = self._pending(False)
        if self.parked is not None and theirs.in_body and theirs.number > self.done:
            self.calls_differ(epoch)  # This member has skipped it.
        if own is None or own.number != theirs.number:
            return self.done >= theirs.number
        if own.signature != theirs.signature and self.done < own.number:
            self.calls_differ(epoch)
        return True

    def calls_differ(self, epoch: int) -> None:
        if epoch == self.view.epoch:
            self.mismatch_suspected = True
            self.freeze()

    def link_failed(self, epoch: int, peer: str, how: str) -> None:
        """A data link of `epoch` broke, stalled or would not open."""
        if epoch == self.view.epoch and not self.frozen:
            self._strikes.add(peer, how, self._context.now, outage=not self._context.liveness.up(peer))
            self.freeze()

    def link_troubles(self) -> dict[str, str]:
        """How each link failed that has done so since the last operation was completed."""
        return self._strikes.troubles()

    def freeze(self) -> None:
        """End this epoch. It never resumes: after a glitch the next view simply has the same members."""
        if not self.frozen:
            self._stop()
            self._announce_freeze(self.others)

    # What the network does.

    def receive(self, sender: str, message: messages.GroupMessage) -> None:
        """Take a message of this group, and of this epoch if it names one."""
        if isinstance(message, messages.Ready):
            self.ready[sender] = message
        elif isinstance(message, messages.Loading):
            self._note_loading(sender, message.refusal)
        elif sender not in self.view.members:
            return
        match message:
            case messages.Leave() | messages.LeaveOk():
                self._departures.receive(sender, message)
                self._departures.let_go(self.view.group, self.done)
            case messages.Broken() if not self.terms.elastic:
                self._end(Ending.BROKEN, message.reason)
            case messages.Parked():
                self.parked_members.add(sender)
            case messages.Absent():
                self._absent.add(sender)
            case messages.Freeze():
                self._said_dead.update(message.dead)
                self.mismatch_suspected |= message.mismatch
                self._stop()
            case messages.Prepare() | messages.Accept():
                self.mismatch_suspected |= isinstance(message, messages.Prepare) and message.mismatch
                election = self._stop()
                if isinstance(message, messages.Accept) and sender == self.view.primary:
                    self._overruled |= message.ballot < election.promised
                election.receive(sender, message)
            case messages.EpochMessage() if self._election:
                self._election.receive(sender, message)

    def link_up(self, peer: str) -> None:
        """Say again whatever the old link may have lost."""
        if peer not in self.others:
            return
        if self._election:
            self._announce_freeze((peer,))
            self._election.link_up(peer)
        elif SUBGROUP in self.view.group:
            # No `Status` describes a subgroup. A peer that has ended it answers that it is absent.
            self._context.send([peer], messages.Decided(self.view))
        elif self.parked is not None and peer == self.view.members[0]:
            self.park(self.parked)
        self._departures.announce([peer], self.view.group, self.done)

    def install(self, view: View) -> None:
        """Take the successor of the present view, or a later view that leaves this member out."""
        me = self._context.me
        if view.mismatch or (self.leaving and me not in view.members):
            # This process may be about to exit, and its going must not overtake the decision.
            self._context.send(self.others, messages.Decided(view))
        if me not in view.members:
            self.view = view
            removal = view.removed.get(me, Removal(Cause.EVICTED, "was left out of the group"))
            ending = Ending.DISSOLVED if removal.cause is Cause.DISSOLVED else Ending.EVICTED
            self._end(Ending.LEFT if self.leaving else ending, removal.text)
            return
        if view.mismatch:
            self.done += 1
            self._mismatches[self.done] = view.mismatch
        if view.release:
            self.parked, self.released = None, view
            self.ready.clear()
            self.skippers.clear()
        self.skippers.update(view.skippers())
        self._strikes.keep_only(view.members)
        self._departures.keep_only(view)
        self._begin_epoch(view)
        self._departures.let_go(view.group, self.done)
        self._departures.announce(self.others, view.group, self.done)
        if self.parked is not None:
            self.park(self.parked)

    def advance(self) -> None:
        """Act on whatever has become true."""
        if self.ended:
            return
        self._warn_of_silence()
        if self.leaving and self._nobody_needs_me():
            if not self.terms.elastic:
                self._end(Ending.LEFT, "left")
                return
            self.freeze()
        if not self.terms.elastic:
            self._require_everyone()
        elif self.excused() or (self.frozen and self._down()):
            self._freeze_for_silence()
            self._require_quorum()
        if self._election and not self.ended:
            if self._context.now - self._frozen_at >= PROBE_AFTER:
                self._context.probe(self.others)
            self._election.advance(self)

    # What an election asks.

    def gone(self) -> set[str]:
        liveness = self._context.liveness
        return self._absent.union(
            peer for peer in self._down() if liveness.dead(peer) or peer in self._said_dead
        )

    def is_quorum(self, voters: Collection[str]) -> bool:
        """Only the primary itself uses its casting vote, so each such decision is sent on its own links."""
        casting = self._context.me if self.view.primary == self._context.me else ""
        return is_quorum(self.view.members, voters, self._gone_for_a_tie(), casting)

    def excused(self) -> set[str]:
        if not self.terms.elastic:
            return set()
        return self.gone().union(filter(self._context.liveness.suspected, self._doubtful()))

    def report(self) -> messages.Report | None:
        excused = self.excused()
        if not self._links_settled(excused) or not self._strikes.may_retry(self._context.now):
            return None
        return messages.Report(
            self.done,
            self._pending(self.mismatch_suspected),
            parked=self.parked is not None,
            leaving=self.leaving and self.terms.elastic,
            yielding=self.yielding,
            encrypt=self.terms.encrypt,
            bad=tuple(sorted(excused.union(self._strikes.bad()))) if self.terms.elastic else (),
            primary=self.terms.primary,
            stand_in=self.terms.stand_in,
        )

    def may_propose(self) -> bool:
        excused = self.excused()
        return self._links_settled(excused) and (
            self._may_fork(excused) or self.is_quorum(set(self.view.members) - excused)
        )

    def propose(self, reports: dict[str, messages.Report]) -> View:
        if self.terms.elastic:
            gone = self.gone()
            reports = {member: report for member, report in reports.items() if member not in gone}
        waiting = {peer for peer, status in self._context.statuses.items() if status.wants == self.view.group}
        return next_view(
            self.view,
            reports,
            missing={member: self._removal(member) for member in self.others if member not in reports},
            ready={peer: claim for peer, claim in self.ready.items() if peer in waiting},
            terms=self.terms,
            arrange=self._context.arrange,
            name=self._context.name,
        )

    def fork(self, reports: dict[str, messages.Report]) -> View | None:
        if not self._may_fork(self.excused()):
            return None
        self.ready.clear()  # They are pledged to the old group id.
        return replace(self.propose(reports), group=self._context.new_group_id(), parent=self.view.group)

    # The rest is private.

    def _note_loading(self, candidate: str, refusal: str) -> None:
        context = self._context
        known = context.statuses.keys() | context.dropouts.keys()
        self.loading = {peer: at for peer, at in self.loading.items() if peer in known}
        self.loading[candidate] = context.now
        if refusal:
            context.actions.append(
                Warn(f"{context.name(candidate)} cannot join, and says: {printable(refusal, 500)}")
            )

    def _stop(self) -> Election:
        if self._election is None:
            self.frozen = True
            self._frozen_at = self._context.now
            self._election = Election(self._context, self.view)
        return self._election

    def _announce_freeze(self, peers: tuple[str, ...]) -> None:
        dead = tuple(filter(self._context.liveness.dead, self._doubtful()))
        self._context.send(
            peers, messages.Freeze(self.view.group, self.view.epoch, dead, self.mismatch_suspected)
        )

    def _end(self, ending: Ending, reason: str) -> None:
        if not self.ended:
            self.frozen = True
            self.ended = Ended(self.view.group, ending, reason)
            self._context.actions.append(self.ended)

    def _doubtful(self) -> list[str]:
        return self._context.liveness.doubtful(self._peers)

    def _down(self) -> list[str]:
        return [peer for peer in self._doubtful() if not self._context.liveness.up(peer)]

    def _links_settled(self, excused: set[str]) -> bool:
        if not (down := self._down()):
            return True
        # When a cut heals the links return one by one. The first quorum must not evict the rest.
        return (self.gone() if self._context.liveness.healing(self.others) else excused).issuperset(down)

    def _has_quorum_without(self, excused: set[str]) -> bool:
        """Whether the rest can go on, whichever of them proposes."""
        members = self.view.members
        return is_quorum(members, set(members) - excused, self._gone_for_a_tie(), self.view.primary)

    def _may_fork(self, excused: set[str]) -> bool:
        """Where steps can be repeated, the primary's side goes on, and so does one that outlives the rest."""
        has_primary = self.view.primary in set(self.view.members) - excused
        return self.terms.fork or (self._context.repeatable and (has_primary or excused <= self.gone()))

    def _gone_for_a_tie(self) -> set[str]:
        """A dead primary counts only if it cannot have gone on unheard, and left a group that trains."""
        view, last = self.view, self._context.heard_out.get(self.view.primary)
        heard_out = last is not None and last.group in ("", view.group) and last.epoch <= view.epoch
        if view.primary in self._absent or (heard_out and not self._overruled):
            return self.gone()
        return self.gone() - {view.primary}

    def _removal(self, peer: str) -> Removal:
        return LEFT if peer in self.leavers else Removal(Cause.EVICTED, self._trouble(peer))

    def _trouble(self, peer: str) -> str:
        if peer in self.leavers:
            return "left"
        if peer in self._absent:
            return "is no longer in the group"
        if peer in self.gone() and not self._context.liveness.dead(peer):
            return "has died"
        return self._context.liveness.trouble(peer)

    def _has_left(self, peer: str) -> bool:
        """In a fixed group: it owes this member nothing, and every later operation raises."""
        return not self.terms.elastic and self.leavers.get(peer, self.done + 1) <= self.done

    def _nobody_needs_me(self) -> bool:
        return not any(map(self._departures.is_needed_by, set(self.others) - self.gone()))

    def _warn_of_silence(self) -> None:
        liveness, doubtful = self._context.liveness, self._doubtful()
        self._warned = {peer: was_up for peer, was_up in self._warned.items() if peer in doubtful}
        for peer in doubtful:
            if liveness.dead(peer) or self._has_left(peer):
                continue
            if liveness.quiet_for(peer) < liveness.silence:
                self._warned.pop(peer, None)
            elif peer not in self._warned or (self._warned[peer] and liveness.silent(peer)):
                self._warned[peer] = liveness.up(peer)
                excused = self.excused()
                goes_on = self._has_quorum_without(excused) or self._may_fork(excused)
                if not (self.terms.elastic and liveness.suspected(peer) and goes_on):
                    text = f"{self._context.name(peer)} {liveness.trouble(peer)}"
                    text = f"{text}; waiting for up to {liveness.stall:g} s{self._about_a_tie(peer)}"
                    self._context.actions.append(Warn(text))

    def _about_a_tie(self, peer: str) -> str:
        """Advice for an elastic group that is split evenly, with `peer` on the other side."""
        if not self.terms.elastic or self.terms.fork or 2 * len(self._down()) != len(self.view.members):
            return ""
        if not self.view.primary:
            return f". To let one machine go on in such a split, start it with {setting('primary', True)}"
        return ". It is the primary, so it may be going on alone" if peer == self.view.primary else ""

    def _require_everyone(self) -> None:
        liveness, name, gone = self._context.liveness, self._context.name, self.gone()
        present = [peer for peer in sorted(gone.union(self._doubtful())) if not self._has_left(peer)]
        lost = [peer for peer in present if peer in gone or liveness.quiet_for(peer) >= liveness.stall]
        reasons = [f"{name(peer)} {self._trouble(peer)}" for peer in lost]
        for peer, how in self._strikes.bad().items():
            reasons.append(f"the data link between {name(self._context.me)} and {name(peer)} fails: {how}")
        if reasons:
            self._context.send(self.others, messages.Broken(self.view.group, reasons[0]))
            self._end(Ending.BROKEN, reasons[0])
        elif any(map(liveness.silent, present)):
            self._freeze_for_silence()

    def _freeze_for_silence(self) -> None:
        """A link that is back within the silence limit ends no epoch, so that operations go on."""
        liveness = self._context.liveness
        if not self.frozen and self._pending(False):
            for peer in filter(liveness.silent, self._down()):
                how = f"it dropped out for longer than {setting('silence_timeout')} ({liveness.silence:g} s)"
                self._strikes.add(peer, how, self._context.now, outage=True)
        self.freeze()

    def _require_quorum(self) -> None:
        liveness, excused = self._context.liveness, self.excused()
        awaited = [peer for peer in excused - self.gone() if liveness.quiet_for(peer) < liveness.stall]
        awaited += filter(liveness.may_be_asleep, excused)
        hopeless = not (awaited or self._may_fork(excused) or self._has_quorum_without(excused))
        # After a sleep, the group may live on in newer members that discovery has yet to find.
        give_up_at = self._context.now + min(REDIAL_TIME, liveness.silence)
        self._give_up_at = min(self._give_up_at, give_up_at) if hopeless else math.inf
        # The members that this one reaches may themselves reach too few for any election to succeed.
        stuck = self._context.now - self._frozen_at >= 2 * liveness.stall + liveness.silence
        if self._context.now >= self._give_up_at or stuck:
            troubles = "; ".join(
                f"{self._context.name(peer)} {self._trouble(peer)}" for peer in sorted(excused)
            )
            size = len(self.view.members)
            if self.view.primary in self.gone() - self._gone_for_a_tie():
                troubles += ", and the primary may have gone on before it ended"
            self._end(
                Ending.NO_QUORUM, f"{size - len(excused)} of {size} members can be reached ({troubles})"
            )
