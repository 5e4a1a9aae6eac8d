"""Keeps each tensor on the disks of two machines, so that the job outlives the one that had the model.

A tensor with one holder goes to the machine that a hash of both picks, so all agree without a word.
A machine that can reach the hub needs no spare copies.
"""

import hashlib
import threading

from ringlet._errors import RingletError
from ringlet._finetune.exchange import Exchange, Notice, Offer
from ringlet._finetune.reporter import Reporter
from ringlet._finetune.weights import JobWeights
from ringlet._log import log
from ringlet._models.tensors import Tensor
from ringlet._pipeline.planning.plan import size_in_words

LOOK_EVERY = 0.5
# Without a change of members, holdings change seldom: when a new split moves layers, say.
ASK_EVERY = 30.0
# Copying stops this often, so that tensors that are needed at once go first.
TURN_BYTES = 32 << 20


class Spares:
    """Owns a thread, which ends soon after `weights` is closed."""

    def __init__(self, weights: JobWeights, exchange: Exchange, reporter: Reporter) -> None:
        self._weights, self._exchange, self._reporter = weights, exchange, reporter
        self._settled = threading.Event()

    def start(self, wait: float) -> None:
        """Call it once the first split is loaded. Waits up to `wait` seconds for this machine's copies."""
        threading.Thread(target=self._run, name="ringlet-spares", daemon=True).start()
        self._settled.wait(wait)

    def _run(self) -> None:
        weights, node = self._weights, self._exchange.node
        known: set[str] | None = None
        asked = node.now()
        try:
            if self._lacking() and weights.reaches_hub():
                self._exchange.notice = Notice(self._exchange.notice.starter, reaches_hub=True)
                return
            while self._lacking():
                if (peers := set(node.connected())) != known or node.now() - asked >= ASK_EVERY:
                    known, asked = (peers if self._copy(peers) else None), node.now()
                    if known is not None:
                        self._settled.set()
                if weights.closed.wait(LOOK_EVERY):
                    return
        except RingletError as error:
            if not weights.closed.is_set():
                log.warning("the job may not outlive the machine that has the model: %s", error)
        finally:
            self._settled.set()

    def _lacking(self) -> list[Tensor]:
        return [t for t in self._weights.tensors.values() if t.nbytes and not self._weights.store.lists(t)]

    def _copy(self, peers: set[str]) -> bool:
        """Whether this machine now has all the copies that fall to it."""
        weights, node, offers = self._weights, self._exchange.node, self._exchange.offers(peers)
        members = membership.view.members if (membership := node.membership()) else ()
        takers = [node.id, *(m for m in members if m in offers and not offers[m].notice.reaches_hub)]
        if not (due := [tensor for tensor in self._lacking() if taker(tensor, takers, offers) == node.id]):
            return True
        self._reporter.say(
            f"Copying {size_in_words(sum(t.nbytes for t in due))} of weights that only one machine has..."
        )
        turn: list[Tensor] = []
        for tensor in due:
            turn.append(tensor)
            if tensor is due[-1] or sum(t.nbytes for t in turn) >= TURN_BYTES:
                if weights.from_peers(turn, offers) or weights.closed.wait(0.001):
                    return False
                turn = []
        self._reporter.say("This machine has its spare copies of the weights.")
        return True


def taker(tensor: Tensor, takers: list[str], offers: dict[str, Offer]) -> str | None:
    """Who should copy a tensor that this machine lacks, if only one other has it."""
    holders = [peer for peer, offer in offers.items() if tensor.digest in offer.tensors]
    if len(holders) != 1:
        return None
    others = (member for member in takers if member not in holders)
    return max(others, key=lambda member: hashlib.sha256(member.encode() + tensor.digest).digest())
