"""The collectives by which members compare notes and come to hold the same state. There is no I/O here."""

import contextlib
from collections import Counter
from typing import NoReturn, TypeVar

import msgspec

from ringlet._errors import MismatchError, PeerLost
from ringlet._group.runner import Runner
from ringlet._log import log
from ringlet._text import printable
from ringlet._training.loop.phases import Phase, StepScope
from ringlet._training.loop.ports import Peers, Replica
from ringlet._wire import Packed

# A download outlasts resets by itself, but not a donor whose process is stopped. That can fail two rounds, as
# its receipt for the first may have been sent already. The second round ends only when it runs again.
ATTEMPTS = 3

T = TypeVar("T")


class Receipt(Packed, frozen=True):
    """After a round of transfers: whether a member holds the state, or else why it cannot take it."""

    holds: bool
    refusal: str = ""


class Agreement:
    """Belongs to one membership. All members must make the same calls."""

    def __init__(self, peers: Peers, replica: Replica, runner: Runner, scope: StepScope) -> None:
        self._peers, self._replica, self._runner, self._scope = peers, replica, runner, scope
        self._node = peers.node

    def gather(self, phase: Phase, value: T, kind: type[T]) -> dict[str, T]:
        """Each contributor's value, in rank order."""
        self._scope.enter(phase)
        payloads = self._peers.all_gather(msgspec.msgpack.encode(value))
        return {member: msgspec.msgpack.decode(payload, type=kind) for member, payload in payloads.items()}

    def spread(self, holds: dict[str, bool]) -> bool:
        """Copy the state of its holders to the rest. Returns False if no holder is left.

        In each round every holder serves one member. Who holds it is not judged again when one dies.
        """
        me, failures = self._node.id, Counter[str]()
        while not all(holds.values()):
            if not (holders := [member for member in holds if holds[member]]):
                return False
            donors = dict(zip((member for member in holds if not holds[member]), holders, strict=False))
            key, held, refusal = str(self._runner.done), holds[me], ""
            with self._replica.serving(key) if me in donors.values() else contextlib.nullcontext():
                try:
                    held = held or (me in donors and self._fetch(donors[me], key, failures))
                except MismatchError as error:
                    refusal = f"cannot take the state of {self._node.name(donors[me])}. {error}"
                receipts = self.gather(Phase.TRANSFER, Receipt(held, refusal), Receipt)
            self.settle_refusals({member: receipt.refusal for member, receipt in receipts.items()})
            holds = {member: receipt.holds for member, receipt in receipts.items() if not receipt.refusal}
        return True

    def settle_refusals(self, refusals: dict[str, str]) -> None:
        """An elastic group goes on without a member whose state does not fit. A fixed one cannot."""
        elastic = self._runner.membership.terms.elastic
        if own := refusals[self._node.id]:
            error = MismatchError(f"steps: this process {own}")
            if elastic:
                self._leave(error)
            raise error
        for member, refusal in refusals.items():
            if refusal:
                text = f"{self._node.name(member)} {printable(refusal, 1000)}"
                if not elastic:
                    raise MismatchError(f"steps: {text}")
                log.warning("the group goes on without a member: %s", text)

    def _fetch(self, donor: str, key: str, failures: Counter[str]) -> bool:
        try:
            self._replica.fetch(donor, key)
        except OSError as error:
            failures[donor] += 1
            if failures[donor] < ATTEMPTS:
                return False
            self._leave(PeerLost(f"steps: the state of {self._node.name(donor)} does not arrive: {error}"))
        return True

    def _leave(self, error: Exception) -> NoReturn:
        self._runner.abandon(error)
        raise error from None
