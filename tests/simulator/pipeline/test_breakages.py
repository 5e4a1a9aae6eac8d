"""The simulator's own test: each of these mistakes in placement or replication must break an invariant."""

from collections import defaultdict

import pytest
from msgspec import structs

from ringlet._pipeline.progress import INITIAL, Version
from ringlet._pipeline.recovery.inventory import Stock
from ringlet._pipeline.recovery.placement import Placement
from ringlet._pipeline.recovery.replication import Replication
from ringlet._pipeline.recovery.snapshots import Snapshots
from ringlet._pipeline.run import Run
from ringlet._pipeline.running import director
from tests.simulator.invariants import Violation
from tests.simulator.pipeline.search import Setup, explore


def go_on_from_a_version_that_is_not_whole(patch):
    init = Stock.__init__
    patch.setattr(Stock, "__init__", lambda self, inventories, units: init(self, inventories, ()))


def start_afresh_after_any_loss(patch):
    patch.setattr(Stock, "go_back", lambda self, progress: structs.replace(progress, version=INITIAL))


def take_a_replayed_step_for_the_first(patch):
    patch.setattr(director, "Version", lambda step, run, tag: Version(step, run, run))


def load_a_moved_unit_as_it_was_at_the_start(patch):
    patch.setattr(Snapshots, "read", lambda self, version, unit, load: True)


def keep_the_step_count_when_the_weights_go_back(patch):
    move = Placement.move

    def skipping(self, attempt):
        move(self, attempt)
        if (reached := len(self.progress.losses)) > self.progress.version.step:
            version = Version(reached, self.progress.run, attempt.tag)
            self.progress = structs.replace(self.progress, version=version)

    patch.setattr(Placement, "move", skipping)


def remove_the_old_copy_before_the_new_one_has_arrived(patch):
    begin = Replication.begin

    def hasty(self, attempt, plan, version, losses):
        begin(self, attempt, plan, version, losses)
        self._snapshots.prune(version, ())

    patch.setattr(Replication, "begin", hasty)


def send_no_copy_to_the_next_stage(patch):
    begin = Replication.begin
    patch.setattr(Replication, "begin", lambda self, attempt, plan, *rest: begin(self, attempt, None, *rest))


def write_older_weights_under_the_name_of_newer(patch):
    write, first = Snapshots.write, defaultdict(dict)

    def stale(self, version, unit, save):
        write(self, version, unit, save)
        file = self.path(version, unit)
        file.write_bytes(first[self].setdefault(unit, file.read_bytes()))

    patch.setattr(Snapshots, "write", stale)


def leave_without_handing_over(patch):
    patch.setattr(Replication, "hurry", lambda *_: True)


def say_done_before_the_result_is_written(patch):
    call = Run._call

    def hopeful(self, asked, *rest):
        places = call(self, asked, *rest)
        return {"a": "desk"} if asked.task is director.Task.ROLL_CALL else places

    patch.setattr(Run, "_call", hopeful)


# Each mistake, the setup and the fault that show it, and the invariant that it breaks.
BREAKAGES = [
    (go_on_from_a_version_that_is_not_whole, Setup(2), "kill", 13),
    (start_afresh_after_any_loss, Setup(2), "kill", 20),
    (take_a_replayed_step_for_the_first, Setup(2), "kill", 19),
    (load_a_moved_unit_as_it_was_at_the_start, Setup(2), "kill", 18),
    (keep_the_step_count_when_the_weights_go_back, Setup(2), "kill", 17),
    (remove_the_old_copy_before_the_new_one_has_arrived, Setup(2), "kill", 19),
    (send_no_copy_to_the_next_stage, Setup(2, durable=False), "kill", 20),
    (write_older_weights_under_the_name_of_newer, Setup(2), "kill", 19),
    (leave_without_handing_over, Setup(2), "sigterm", 20),
    (say_done_before_the_result_is_written, Setup(2), "kill", 21),
]


@pytest.mark.parametrize(
    ("mistake", "setup", "fault", "invariant"), BREAKAGES, ids=[b[0].__name__ for b in BREAKAGES]
)
def test_the_search_finds(monkeypatch, mistake, setup, fault, invariant):
    mistake(monkeypatch)
    with pytest.raises(Violation) as caught:
        list(explore(setup, [fault], stride=3))
    assert caught.value.invariant == invariant
