"""What must hold in every run. The numbers are those of docs/internals/protocol.md."""

import math

from ringlet._membership.actions import Ended, Ending, Installed, Send
from ringlet._membership.messages import Decided, EpochMessage
from ringlet._membership.succession import DISSOLVED, LEFT
from tests.simulator.network import SILENCE

SAVED = "saved"


class Violation(AssertionError):
    def __init__(self, invariant, text):
        super().__init__(f"invariant {invariant}: {text}")
        self.invariant = invariant


def require(invariant, condition, text):
    if not condition:
        raise Violation(invariant, text)


def agree(first, second):
    """A checkpoint stands for whatever led to it."""
    return all(a is b or a == b or SAVED in (a, b) for a, b in zip(first, second, strict=False))


class Epoch:
    def __init__(self, view):
        self.view = view
        # Each member's last operation, the longest history of any member, and who has moved on.
        self.done = {m: done + bool(view.mismatch) for m, done in zip(view.members, view.done, strict=True)}
        self.history = []
        self.left = set()
        # By step: the weights that it began with. By operation: the result, and the step that it was made in.
        self.weights, self.results, self.steps = {}, {}, {}


class Monitor:
    def __init__(self, world):
        self._world = world
        self.epochs = {}
        # Every message, as (sender, peers, message), and every ending, as (member, Ended).
        self.sent = []
        self.endings = []
        self._places = {}

    def views(self):
        return [epoch.view for epoch in self.epochs.values()]

    def has_left(self, node, view):
        return node.id in self._epoch(view).left

    def acted(self, node, action):
        if isinstance(action, Send):
            self.sent.append((node.id, action.peers, action.message))
            if isinstance(action.message, Decided):
                self._epoch(action.message.view)
        elif isinstance(action, Installed):
            self._installed(node, action.view)
        elif isinstance(action, Ended):
            self.endings.append((node.id, action))
            if action.ending is Ending.NO_QUORUM:
                self._gave_up(node)
            if "/" not in action.group:
                self._move(node, None)

    def deliver(self, node, sender, message):
        membership = node.membership()
        stale = (
            membership
            and isinstance(message, EpochMessage)
            and (message.group, message.epoch) != (membership.view.group, membership.view.epoch)
        )
        frozen = stale and membership.frozen
        node.core.receive(sender, message)
        require(9, not stale or membership.frozen == frozen, "a message of another epoch froze this one")

    def entered(self, node, view):
        program = node.program
        if node.id in view.joined:
            whole = len(program.history) == node.core.first_step * len(program.job.calls)
            require(8, whole, f"{node.id} joined without the state")
            self._share_history(node, view, invariant=8)

    def begins_step(self, node, view):
        weights = self._epoch(view).weights.setdefault(node.program.step, node.program.replica.weights)
        require(14, node.program.replica.weights == weights, f"{node.id} begins a step with other weights")

    def overwrites_result(self, node, view, number):
        behind = min(self._epoch(view).done.values()) < number - 1
        require(6, not behind, f"{node.id} spoils result {number - 1} while a member still lacks it")

    def serves(self, holder, held, number):
        require(6, held == number, f"{holder.id} is asked for result {number} and holds {held}")

    def completed(self, node, view, number, call, result, frozen):
        require(5, not frozen, f"{node.id} completed operation {number} while frozen")
        done = self._epoch(view).done
        done[node.id] = number
        require(
            2, self._epoch(view).results.setdefault(number, result) == result, f"#{number} has two results"
        )
        if node.program.in_step:
            step = self._epoch(view).steps.setdefault(number, node.program.step)
            require(16, step == node.program.step, f"#{number} mixes steps {step} and {node.program.step}")
        require(5, number - min(done.values()) <= 1, f"members are more than one operation apart: {done}")
        require(3, len(result.cells) == max(call, 0), "the result has the wrong length")
        for index, cell in enumerate(result.cells):
            expected = [(member, number, index) for member in sorted(result.contributors)]
            require(3, sorted(cell.inputs) == expected, f"cell {index} of #{number} sums {cell.inputs}")
            total = math.fsum(0.1 * ord(m[0]) + 1 / (number + index + 2) for m in result.contributors)
            require(3, math.isclose(cell.value, total), f"cell {index} is {cell.value}, not {total}")

    def returned(self, node, view):
        self._share_history(node, view, invariant=2)

    def finish(self):
        """Of all that was returned in an epoch, only the last result may differ from what came after."""
        for (group, number), epoch in self.epochs.items():
            view = epoch.view
            require(
                1, number == 0 or (view.parent or group, number - 1) in self.epochs, "a view has no parent"
            )
            settled = epoch.history[:-1]
            for (other, later), successor in self.epochs.items():
                if other == group and later > number:
                    require(7, agree(settled, successor.history), "two results lie outside the history")

    def _epoch(self, view):
        epoch = self.epochs.get((view.group, view.epoch))
        if epoch is None:
            epoch = self.epochs[view.group, view.epoch] = Epoch(view)
            self._decided(view)
        elif epoch.view is not view:
            require(1, epoch.view == view, f"two views of one epoch: {epoch.view} and {view}")
        return epoch

    def _decided(self, view):
        before = self.epochs.get((view.parent or view.group, view.epoch - 1))
        nodes = self._world.nodes
        primaries = [m for m in view.members if nodes[m].program.job.terms.primary and "/" not in view.group]
        require(15, primaries in ([], list(view.members[:1])), f"{primaries} are primaries in {view.members}")
        if before is None:
            return
        old = before.view
        require(1, set(view.members) - set(view.joined) <= set(old.members), "a member came from nowhere")
        require(5, max(view.done, default=0) - min(view.done, default=0) <= 1, f"done is {view.done}")
        for member, done in zip(view.members, view.done, strict=True):
            require(5, before.done.get(member, done) == done, f"the view misstates how far {member} is")
        if view.joined:
            require(8, view.release and len(set(view.done)) == 1, "members were added in mid-step")
        if "/" in view.group or not nodes[old.members[0]].program.job.terms.elastic:
            require(1, view.members == old.members, "a fixed group changed its members")
        for member, reason in view.removed.items():
            excused = reason in (LEFT, DISSOLVED) or member in before.left or not nodes[member].alive
            excused = excused or nodes[member].outcome or self._world.disrupted
            excused = excused or any(member == skip[0] for skip in nodes[member].program.job.skips)
            absent = self._places.get(member) is not before
            require(11, excused or absent, f"{member} was evicted for no good reason: it {reason}")
        if DISSOLVED in view.removed.values():
            dissolved = {v.group for v in self.views() if DISSOLVED in v.removed.values()}
            require(10, {v.group for v in self.views()} - dissolved, "every group has dissolved into another")

    def _installed(self, node, view):
        epoch = self._epoch(view)
        if "/" in view.group:
            return
        continuing = self._places.get(node.id) is not None
        self._move(node, epoch)
        if continuing:
            self._share_history(node, view, invariant=2)
        if view.joined and continuing:
            require(8, not node.program.in_step and not node.program.call, "a member was not parked")

    def _gave_up(self, node):
        world, epoch = self._world, self._places[node.id]
        present = [m for m in epoch.view.members if world[m].running and m not in epoch.left]
        near = [m for m in present if m == node.id or world.network.reachable(node.id, m)]
        calm = world.clock.now > world.last_fault + 2 * SILENCE
        require(13, not calm or 2 * len(near) <= len(epoch.view.members), f"{node.id} gave up on a majority")

    def _move(self, node, epoch):
        if before := self._places.get(node.id):
            before.left.add(node.id)
            if epoch is None or epoch.view.group != before.view.group:
                for skipped in self.epochs.values():
                    if skipped.view.group == before.view.group:
                        skipped.left.add(node.id)
        self._places[node.id] = epoch

    def _share_history(self, node, view, invariant):
        epoch, history = self._epoch(view), node.program.history
        require(invariant, agree(epoch.history, history), f"{node.id} has diverged in epoch {view.epoch}")
        if len(history) > len(epoch.history):
            epoch.history = list(history)
