"""Pipelines on real hosts, against a plain loop in one process. The hosts' processes serve all the tests."""

import functools
import os
import secrets
import shutil
import signal

import pytest

from lab import Lab, needs_module, needs_namespaces, wait_until

needs_module("torch", "transformers", "peft", "trl")

import safetensors.torch  # noqa: E402
import torch  # noqa: E402

import ringlet  # noqa: E402
from tests.pipeline import jobs, members, modules, preferences  # noqa: E402
from tests.training.dictated import INT8, ROUNDS, SPARSE, WHOLE  # noqa: E402

close = functools.partial(pytest.approx, abs=1e-4)


class Machines:
    def __init__(self, lab):
        self.lab, self.hosts = lab, lab.hosts(3)
        self.processes = [host.start(members.serve) for host in self.hosts]
        self._running, self._logged = {}, {}

    def start(self, number, job, **own):
        process = self.processes[number]
        process.drain("step")
        self._logged[number] = len(process.stderr)
        process.tell(job | own)
        self._running[number] = process.expect("pid", 120)

    def end(self, number):
        outcome = self.processes[number].expect("ended", 120)
        del self._running[number]
        return outcome

    def run(self, job, own=({}, {}, {})):
        for number, settings in enumerate(own):
            self.start(number, job, **settings)
        return [self.end(number) for number in range(len(own))]

    def await_step(self, number, step):
        while self.processes[number].expect("step", 120) < step:
            pass

    def await_log(self, number, text):
        wait_until(lambda: text in self.log(number), what=f"{text!r} in a log")

    def await_death(self):
        def ended():
            return [
                (number, each) for number in self._running for each in self.processes[number].drain("ended")
            ]

        ((number, outcome),) = wait_until(ended, 120, "a death")
        del self._running[number]
        assert outcome is None
        return number

    def signal(self, number, which):
        os.kill(self._running[number], which)

    def log(self, number):
        return self.processes[number].stderr[self._logged[number] :]

    def reset(self):
        for number in list(self._running):
            if not self.processes[number].drain("ended"):
                self.signal(number, signal.SIGKILL)
                self.end(number)
        self._running.clear()


@pytest.fixture(scope="module")
def standing_machines():
    needs_namespaces()
    with Lab() as lab:
        yield Machines(lab)


@pytest.fixture
def machines(standing_machines):
    yield standing_machines
    print(standing_machines.lab.output())
    standing_machines.reset()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda kind: jobs.save_model(tmp_path_factory.mktemp(kind), kind))


def job(model, steps, size=3, elastic=True, **settings):
    join = {"name": secrets.token_hex(4), "size": size, "elastic": elastic} | settings.pop("join", {})
    return {"model": model, "steps": steps, "join": join, "split": "pipeline"} | settings


@functools.cache
def expected(folder, steps, lora_rank):
    import peft

    losses, model = jobs.reference(folder, steps, lora_rank)
    tensors = peft.get_peft_model_state_dict(model) if lora_rank else dict(model.named_parameters())
    sample = model.generate(torch.tensor([jobs.PROMPT]), max_new_tokens=4, do_sample=False, eos_token_id=None)
    return losses, jobs.mean_loss(model, jobs.VALIDATION).item(), sample[0, 3:].tolist(), tensors


def assert_as_plain(outcomes, job):
    losses, validation, sample, tensors = expected(job["model"], job["steps"], job.get("lora_rank"))
    for outcome in outcomes:
        assert isinstance(outcome, dict), outcome
        assert outcome["losses"] == close(losses)
        steps = [step for step, *_ in outcome["reports"]]
        assert steps == sorted(set(steps))
        assert [loss for _, loss, *_ in outcome["reports"]] == close([losses[step - 1] for step in steps])
        assert (outcome["validation"], outcome["sample"]) == (close(validation), sample)
        assert outcome["tensors"].keys() == tensors.keys()
        for name, values in outcome["tensors"].items():
            assert values == pytest.approx(tensors[name].flatten()[:8].tolist(), abs=5e-4), name


@pytest.mark.parametrize("lora_rank", [4, None])
@pytest.mark.parametrize("kind", jobs.SETTINGS)
def test_a_pipeline_and_data_parallelism_train_as_a_plain_loop_does(machines, model, kind, lora_rank):
    for split, size in ("pipeline", 3), ("data", 2):
        work = job(model(kind), 4, size, elastic=bool(lora_rank), split=split, lora_rank=lora_rank)
        outcomes = machines.run(work, [{}] * size)
        assert_as_plain(outcomes, work)
        assert [report[2:] for report in outcomes[0]["reports"]] == [[size, split]] * 4
        assert "nothing" not in outcomes[0]["plans"][0]["holds"]


def test_dropout_does_not_depend_on_the_split(machines, model, tmp_path):
    folder = jobs.save_model(tmp_path, "gpt2", resid_pdrop=0.2, embd_pdrop=0.2, attn_pdrop=0.2)
    with ringlet.join(size=1) as group, jobs.pipeline(group, folder) as pipe:
        alone = [report.loss for report in pipe.train(4)]
    assert alone != close(expected(model("gpt2"), 4, None)[0])
    for split in "pipeline", "data":
        first, _ = machines.run(job(folder, 4, 2, split=split), [{}] * 2)
        assert first["losses"] == close(alone)
    assert first["plans"][0]["reason"].startswith("Data parallel, as asked")


@pytest.mark.parametrize(
    ("kind", "lora_rank", "split"),
    [
        ("llama", None, "pipeline"),
        ("qwen3", 4, "pipeline"),
        ("gemma3_text", 4, "pipeline"),
        ("gpt2", None, "data"),
    ],
)
def test_each_stage_is_killed_at_a_random_moment_and_a_newcomer_takes_a_share(
    machines, model, kind, lora_rank, split
):
    work = job(model(kind), 16, lora_rank=lora_rank, split=split, checkpoint_every=3)
    # The group is seen with two stages after each kill, and then waits for a third.
    work |= {"kills": [(2, 0), (7, 1), (12, 2)], "sizes": [(4, 2), (5, 3), (9, 2), (10, 3), (14, 2), (15, 3)]}
    for number in range(3):
        machines.start(number, work)
    for step in 5, 10, 15:
        victim = machines.await_death()
        machines.await_step((victim + 1) % 3, step)
        machines.start(victim, work)
    outcomes = [machines.end(number) for number in range(3)]
    assert_as_plain(outcomes, work)
    newest = outcomes[victim]
    assert (newest["started"], newest["before"], newest["reports"][-1][2]) == (15, None, 3)
    assert "nothing" not in newest["plans"][-1]["holds"]


@pytest.mark.parametrize("split", ["pipeline", "data"])
def test_dpo_gives_the_losses_of_trl_through_a_kill(machines, model, tmp_path, split):
    folder, settings = model("llama"), {"lora_rank": 4, "objective": "dpo"}
    with ringlet.join(size=1) as group, jobs.pipeline(group, folder, **settings) as pipe:
        losses = preferences.trl_losses(folder, pipe.adapter_config, jobs.gathered(pipe), 6, tmp_path)
    outcomes = machines.run(job(folder, 6, split=split, kills=[(2, 1)], sizes=[(4, 2)], **settings))
    outcomes.remove(None)
    assert [outcome["losses"] for outcome in outcomes] == [close(losses)] * 2


def test_loras_dropout_does_not_depend_on_the_split(machines, model):
    settings = {"lora_rank": 4, "lora_targets": "all-linear,embedding,head"}
    alone = []
    for dropout in 0.0, 0.3:
        with (
            ringlet.join(size=1) as group,
            jobs.pipeline(group, model("llama"), lora_dropout=dropout, **settings) as pipe,
        ):
            alone.append([report.loss for report in pipe.train(3)])
    assert alone[0] != close(alone[1])
    first, _ = machines.run(job(model("llama"), 3, 2, lora_dropout=0.3, **settings), [{}] * 2)
    assert first["losses"] == close(alone[1])


def test_the_majority_goes_on_past_a_cut_cable_and_the_third_machine_returns(machines, model):
    work = job(model("llama"), 10, lora_rank=4, sizes=[(6, 2), (8, 3)], join={"silence_timeout": 3})
    for number in range(3):
        machines.start(number, work)
    machines.await_step(2, 2)
    machines.hosts[2].cut()
    try:
        machines.await_step(0, 8)
    finally:
        machines.hosts[2].heal()
    outcomes = [machines.end(number) for number in range(3)]
    assert_as_plain(outcomes, work)
    assert [report[2] for report in outcomes[0]["reports"][6:]] == [2, 2, 3, 3]
    assert 7 not in [report[0] for report in outcomes[2]["reports"]]


def test_any_one_folder_resumes_under_another_split_or_number_of_machines(machines, model, tmp_path):
    work = job(model("llama"), 3)
    machines.run(work, [{"checkpoint": tmp_path / "a"}, {"checkpoint": tmp_path / "b"}, {}])
    shutil.rmtree(tmp_path / "a")
    outcomes = machines.run(
        job(work["model"], 6, 2, split="data"), [{"checkpoint": tmp_path / name} for name in "cb"]
    )
    assert [outcome["started"] for outcome in outcomes] == [3, 3]
    work = job(work["model"], 10, 1, elastic=False)
    (alone,) = machines.run(work, [{"checkpoint": tmp_path / "c"}])
    assert [report[0] for report in alone["reports"]] == [7, 8, 9, 10]
    assert_as_plain([alone], work)


def test_a_machine_with_other_settings_is_refused_and_a_fixed_group_reports_a_loss(machines):
    for refusal in machines.run(job("mixed", 3, 2), [{"seed": 1}, {"seed": 2}]):
        assert refusal.startswith("MismatchError") and "differs from this machine in seed" in refusal

    work = job("mixed", 4, 2, sizes=[(2, 3)])
    machines.start(0, work)
    machines.start(1, work)
    machines.await_step(0, 2)
    machines.start(2, work, lr=0.5)
    assert "differs from this machine in lr (0.0015 there, 0.5 here)" in machines.end(2)
    machines.start(2, work)
    losses, _ = modules.plain_loop(modules.mixed(), 4)
    assert [machines.end(number)["losses"] for number in range(3)] == [close(losses)] * 3

    outcomes = machines.run(job("mixed", 10_000, elastic=False, kills=[(2, 1)]))
    assert sorted(str(outcome).partition(":")[0] for outcome in outcomes) == ["None", "PeerLost", "PeerLost"]


def test_ctrl_c_at_any_moment_hands_the_step_over_and_the_one_folder_loses_none(machines, tmp_path):
    work = job("mixed", 10_000, 2, checkpoint_every=10_000)
    machines.start(0, work, checkpoint=tmp_path)
    machines.start(1, work)
    for number, step in (1, 5), (0, 40):
        machines.await_step(number, step)
        machines.signal(number, signal.SIGINT)
        assert machines.end(number).startswith(("Stopped", "KeyboardInterrupt"))
    made = max([40, *machines.processes[0].drain("step")])
    assert "going back" not in machines.log(0)
    (alone,) = machines.run(job("mixed", made + 3, 1), [{"checkpoint": tmp_path}])
    assert alone["started"] >= made
    assert alone["losses"][:45] == pytest.approx(
        modules.plain_loop(modules.mixed(), made + 3)[0][:45], abs=1e-3
    )


def test_modules_keep_their_running_statistics_through_a_kill(machines):
    outcomes = machines.run(job("mixed", 8, kills=[(3, 1)], sizes=[(5, 2)]))
    outcomes.remove(None)
    losses, validation = modules.plain_loop(modules.mixed(), 8)
    assert [(each["losses"], each["validation"]) for each in outcomes] == [
        (close(losses), close(validation))
    ] * 2


def test_layers_move_away_from_a_machine_that_slows_down(machines):
    slowed, other = machines.run(job("slow", 6, 2), [{"slowdown": 40}, {}])
    assert slowed["plans"][-1]["own layers"] <= 1 < slowed["plans"][0]["own layers"]
    assert slowed["losses"] == other["losses"] == close(modules.plain_loop(modules.slow(), 6)[0])


@pytest.mark.parametrize("split", ["pipeline", "data"])
def test_a_step_that_is_not_finite_stops_every_machine(machines, tmp_path, split):
    for error in machines.run(job("infinite", 3, 2, split=split, checkpoint=tmp_path), [{}] * 2):
        assert error.startswith("RingletError: Step 2 has a loss of nan")
    (alone,) = machines.run(job("mixed", 3, 1, checkpoint=tmp_path), [{}])
    assert (alone["started"], alone["losses"]) == (1, close(modules.plain_loop(modules.mixed(), 3)[0]))


def test_a_failed_allocation_gets_a_new_plan_and_a_survivor_streams_what_it_cannot_hold(machines, tmp_path):
    tables = modules.tables(streams=True)
    safetensors.torch.save_model(tables, weights := str(tmp_path / "tables.safetensors"))
    settings = {"weights": weights, "room": int(2.75 * modules.TABLE_BYTES), "checkpoint_every": 1}
    work = job("frozen tables", 5, 2, copied=[3], sizes=[(4, 1)], **settings)
    machines.start(0, work)
    machines.start(1, work, starved=1, room=9 * modules.TABLE_BYTES)
    machines.await_step(1, 4)
    assert "ran out of memory, so the plan is made again" in machines.log(1)
    machines.signal(1, signal.SIGKILL)
    survivor = machines.end(0)
    assert survivor["plans"][-1]["streamed"] == [3]
    assert survivor["losses"] == close(modules.plain_loop(tables, 5)[0])


def test_the_primary_goes_on_alone_by_streaming_when_its_helper_falls_silent(machines, tmp_path):
    tables = modules.tables(streams=True)
    safetensors.torch.save_model(tables, weights := str(tmp_path / "tables.safetensors"))
    settings = {"weights": weights, "room": int(2.75 * modules.TABLE_BYTES), "checkpoint_every": 1}
    work = job("frozen tables", 5, 2, copied=[3], sizes=[(4, 1)], join={"silence_timeout": 2}, **settings)
    machines.start(0, work, join=work["join"] | {"primary": True})
    machines.start(1, work, room=9 * modules.TABLE_BYTES)
    machines.await_step(0, 4)
    machines.hosts[1].cut()
    try:
        alone = machines.end(0)
    finally:
        machines.hosts[1].heal()
    assert not any(alone["plans"][0]["streamed"]) and alone["plans"][-1]["streamed"] == [3]
    assert alone["losses"] == close(modules.plain_loop(tables, 5)[0])


def test_a_survivor_that_cannot_hold_the_model_saves_and_waits_for_a_newcomer(machines, tmp_path):
    tables = modules.tables()
    safetensors.torch.save_model(tables, weights := str(tmp_path / "tables.safetensors"))
    settings = {"weights": weights, "split": "auto", "room": int(2.75 * modules.TABLE_BYTES)}
    (refusal,) = machines.run(job("tables", 8, 1, **settings), [{}])
    assert "does not fit" in refusal and "MB of memory is missing" in refusal

    work = job("tables", 8, 2, kills=[(3, 0)], sizes=[(5, 2)], copied=[2], checkpoint_every=1, **settings)
    for number in range(2):
        machines.start(number, work, checkpoint=tmp_path / str(number))
    victim = machines.await_death()
    machines.await_log(1 - victim, "is saved. Waiting up to 600 s for another machine")
    assert "MB of memory is missing" in machines.log(1 - victim)
    machines.start(2, work, kills=[])
    survivor, newcomer = machines.end(1 - victim), machines.end(2)
    assert "as the whole model needs" in survivor["plans"][0]["reason"]
    assert survivor["losses"] == newcomer["losses"] == close(modules.plain_loop(tables, 8)[0])


@pytest.mark.parametrize(("split", "compression"), [("pipeline", "auto"), ("data", "int8")])
def test_compression_sends_less_and_stays_near_a_plain_loop(machines, model, split, compression):
    work, sent = job(model("llama"), 4, 2, elastic=False, split=split, places=[1, 2, 2, 2]), {}
    for method in None, compression:
        first, second = machines.run(work | {"compression": method}, [{}] * 2)
        sent[method] = first["sent"] + second["sent"]
    losses, validation, *_ = expected(work["model"], 4, None)
    assert first["tensors"] == second["tensors"]
    assert [*first["losses"], first["validation"]] == pytest.approx([*losses, validation], abs=0.01)
    assert first["losses"] != pytest.approx(losses, abs=1e-6)
    assert sent[compression] < 0.8 * sent[None]


def test_streamed_rounds_outlive_a_death_and_a_join_and_resume_without_compression(machines, tmp_path):
    places = [WHOLE, *[ROUNDS] * 7, INT8, *[SPARSE] * 5]
    work = job("mixed", 14, split="data", compression="auto", places=places, kills=[(2, 2)], sizes=[(6, 3)])
    folders = [{"checkpoint": str(tmp_path / str(number)), "checkpoint_every": 1} for number in range(3)]
    for number in range(3):
        machines.start(number, work, **folders[number])
    dead = machines.await_death()
    machines.start(dead, work | {"kills": []}, **folders[dead])
    outcomes = [machines.end(number) for number in range(3)]
    losses, validation = modules.plain_loop(modules.mixed(), 14)
    assert "streamed rounds" in machines.log(dead)
    assert len({outcome["held"] for outcome in outcomes}) == 1
    assert outcomes[0]["losses"] != close(losses)
    assert outcomes[0]["losses"] == pytest.approx(losses, abs=0.05)
    assert outcomes[0]["validation"] == pytest.approx(validation, abs=0.05)

    # Each folder has its own member's moments.
    outcomes = machines.run(job("mixed", 17, split="data"), folders)
    assert [outcome["started"] for outcome in outcomes] == [14] * 3
    assert len({outcome["held"] for outcome in outcomes}) == 1
