"""What befalls a fine-tune at home, as short stories. Every run is also checked against an unbroken one."""

from dataclasses import replace

import pytest
from msgspec import structs

from ringlet._pipeline.progress import Wish
from tests.simulator.pipeline.home import Home, Machine
from tests.simulator.pipeline.program import Job

JOB = Job(steps=12, every=4)
ALL_FINISH = {"desk": "finished", "laptop": "finished"}


def pair(job=JOB, room=4):
    return Home(Machine("desk", room), Machine("laptop", room, durable=False), job=job).begin()


def with_folders(*names, job=JOB):
    return Home(*map(Machine, names), job=job)


def holders(machine):
    return {stage.name for stage in machine.program.run.plan.working}


def test_an_unbroken_run_reports_every_step_and_leaves_a_whole_checkpoint():
    home = pair()
    assert home.finish() == ALL_FINISH
    desk = home.machines["desk"]
    assert holders(desk) == {"desk", "laptop"}
    assert desk.program.reported == list(range(1, 13))
    assert (home.lost, desk.saved, home.has_result("desk")) == (0, 12, True)


def test_the_desk_goes_back_to_the_last_copy_when_the_laptop_is_killed():
    home = pair().reach(7).kill("laptop")
    assert home.finish() == {"desk": "finished", "laptop": "crashed"}
    assert home.lost == 7 - 4
    assert home.machines["desk"].program.reported == list(range(1, 13))


def test_a_kill_costs_data_parallelism_nothing():
    home = pair(replace(JOB, split="data")).reach(7).kill("laptop")
    assert home.finish()["desk"] == "finished"
    assert home.lost == 0


def test_a_latecomer_takes_a_stage_and_no_step_is_made_again():
    home = Home(Machine("desk"), Machine("laptop", durable=False), job=replace(JOB, steps=30))
    home.begin("desk").reach(3).launch("laptop")
    assert home.finish() == ALL_FINISH
    assert holders(home.machines["desk"]) == {"desk", "laptop"}
    assert home.lost == 0


def test_a_desk_that_is_too_small_waits_for_the_laptop_to_be_started_again():
    home = pair(room=2).reach(6).kill("laptop").run_for(10)
    assert home.step == 6
    assert home.launch("laptop").finish() == ALL_FINISH
    assert home.lost == 6 - 4


def test_a_laptop_comes_back_from_a_closed_lid_with_weights_that_the_desk_has_made_again():
    home = pair(replace(JOB, steps=30, pace=1)).reach(6).close_lid("laptop", 8)
    assert home.finish() == ALL_FINISH
    assert home.lost == 6 - 4
    assert holders(home.machines["desk"]) == {"desk", "laptop"}


def test_a_power_cut_on_all_resumes_from_the_checkpoint_under_another_split():
    home = pair().reach(10).cut_power("desk").cut_power("laptop")
    assert home.begin("desk").finish()["desk"] == "finished"
    assert home.machines["desk"].program.reported == [9, 10, 11, 12]


def test_a_damaged_file_that_another_machine_loads_gives_way_to_the_checkpoint_before():
    home = pair().reach(10).kill("desk").kill("laptop")
    home.machines["desk"].damage(step=8, unit=2)
    assert home.begin().finish() == ALL_FINISH
    assert home.lost == 10 - 4


def test_a_power_cut_on_all_costs_under_two_minutes_although_a_copy_takes_ten():
    job = replace(JOB, steps=40, pace=10, every=None, copying=600)
    home = Home(Machine("desk"), Machine("laptop"), job=job).begin()
    home.reach(35).cut_power("desk").cut_power("laptop")
    assert home.machines["desk"].saved == 0
    assert len(list(home.machines["desk"].folder.iterdir())) <= 3
    home.job = replace(job, copying=0.01)
    assert home.begin().finish() == ALL_FINISH
    assert home.lost * job.pace <= 120


@pytest.mark.parametrize("apart", [0, 0.03, 0.1, 1])
@pytest.mark.parametrize("order", [("desk", "laptop"), ("laptop", "desk")])
def test_ctrl_c_on_both_leaves_the_last_step_on_the_desk(order, apart):
    home = pair(replace(JOB, steps=30, every=100)).reach(7)
    home.press_ctrl_c(order[0]).run_for(apart).press_ctrl_c(order[1])
    assert set(home.finish().values()) == {"Stopped"}
    assert (home.machines["desk"].saved, home.lost) == (home.step, 0)


def test_two_neighbours_without_folders_leave_at_once_and_the_third_loses_nothing():
    machines = [Machine(name, durable=False) for name in ("desk", "laptop", "mini")]
    home = Home(*machines, job=replace(JOB, every=100)).begin().reach(5)
    assert home.ask("desk", Wish.LEAVE).ask("laptop", Wish.LEAVE).finish()["mini"] == "finished"
    assert home.lost == 0


def test_a_stop_holds_although_the_desk_dies_while_it_saves():
    home = with_folders("desk", "laptop", job=replace(JOB, copying=1)).begin().reach(5)
    assert home.press_ctrl_c("desk").run_for(0.5).kill("desk").finish()["laptop"] == "Stopped"


def test_after_a_second_ctrl_c_the_survivor_keeps_its_half_of_the_last_step():
    home = with_folders("desk", "laptop", job=replace(JOB, every=100, pace=1)).begin().reach(8).run_for(0.3)
    home.leave_at_once("laptop").run_for(2).press_ctrl_c("desk").finish()
    before = len(home.machines["desk"].steps)
    assert home.begin().finish() == ALL_FINISH
    assert home.machines["desk"].steps[before:] == [9, 10, 11, 12]


def test_the_laptop_goes_on_after_a_kill_of_the_desk_that_loses_its_last_words():
    home = pair().reach(6)
    home.reset(home.process("desk"), home.process("laptop"))
    assert home.kill("desk", flush=False).finish()["laptop"] == "finished"
    assert home.has_result("laptop")


def test_the_desk_goes_on_alone_when_both_other_lids_close():
    home = with_folders("desk", "laptop", "mini").begin().reach(6)
    home.close_lid("laptop", 100).close_lid("mini", 100).run_for(20)
    assert home.has_result("desk")


def test_a_machine_that_asks_to_be_the_primary_takes_the_role_from_the_desk_and_gives_it_back():
    home = with_folders("desk", "laptop", "mini", job=replace(JOB, steps=60)).begin("desk", "laptop").reach(2)
    desk = home.machines["desk"].node
    home.job = replace(home.job, terms=structs.replace(home.job.terms, primary=True))
    home.launch("mini").run_until(lambda: desk.membership().view.primary == home.process("mini"))
    home.press_ctrl_c("mini").run_until(lambda: desk.membership().view.primary == desk.id)
    assert home.finish().items() >= ALL_FINISH.items()


def test_a_second_starter_joins_and_the_first_stays_the_primary():
    home = with_folders("desk", "laptop", job=replace(JOB, steps=30)).begin("desk").reach(2)
    home.machines["laptop"].starts = True
    assert home.launch("laptop").finish() == ALL_FINISH
    assert {view.primary for view in home.monitor.views() if len(view.members) > 1} == {home.process("desk")}


def test_the_group_goes_forward_to_a_latecomers_checkpoint():
    home = with_folders("desk", "laptop", job=replace(JOB, steps=40, pace=1)).begin().reach(4).kill("desk")
    home.reach(30).press_ctrl_c("laptop").finish()
    furthest, desk = home.step, home.machines["desk"]
    home.begin("desk").run_for(3).launch("laptop")
    assert home.finish() == ALL_FINISH
    assert not set(desk.steps) & set(range(15, furthest + 1))


@pytest.mark.parametrize("victim", ["desk", "laptop"])
def test_a_kill_while_the_result_is_written_leaves_it_on_the_other_machine(victim):
    home = with_folders("desk", "laptop", job=replace(JOB, loading=1)).begin().reach(12).run_for(0.5)
    home.kill(victim).finish()
    assert [name for name in home.machines if home.has_result(name)] == list({"desk", "laptop"} - {victim})
