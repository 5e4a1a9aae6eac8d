"""A member that makes no new step says what it does instead."""

import itertools

from tests.simulator.pipeline.home import Home, Machine
from tests.simulator.pipeline.host import Host
from tests.simulator.pipeline.program import Job


def test_a_desk_says_that_it_waits_and_then_that_it_replays(monkeypatch):
    said = []
    monkeypatch.setattr(Host, "show", lambda host, holds, step, course: said.append(course.activity))
    home = Home(Machine("desk", 2), Machine("laptop", 2, durable=False), job=Job(steps=12, every=4)).begin()
    home.reach(6).kill("laptop").run_for(10)
    assert said[-1] == "waiting for a machine with more memory"
    home.launch("laptop").finish()
    replays = [text for text, _ in itertools.groupby(said) if text.startswith("replaying")]
    assert set(replays) == {f"replaying step {step}, to get back to step 6" for step in (5, 6)}
