"""What befalls a fine-tune at home, as short stories. Every run is also checked against an unbroken one."""

from dataclasses import replace

from tests.simulator.pipeline.home import Home, Machine
from tests.simulator.pipeline.program import Job

JOB = Job(steps=12, every=4)
ALL_FINISH = {"desk": "finished", "laptop": "finished"}


def pair(job=JOB, room=4):
    return Home(Machine("desk", room), Machine("laptop", room, durable=False), job=job).begin()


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
    assert home.machines["desk"].program.result == home.machines["laptop"].program.result


def test_a_power_cut_on_all_resumes_from_the_checkpoint_under_another_split():
    home = pair().reach(10).cut_power("desk").cut_power("laptop")
    assert home.begin("desk").finish()["desk"] == "finished"
    assert home.lost == 10 - 8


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
