"""Rounds with a least and a most number of launchers, as torchrun's MIN:MAX asks for."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from lab import wait_until
from ringlet._launch.rendezvous import Rendezvous, launcher_settings
from ringlet._launch.states import LaunchResult


def test_one_too_many_waits_and_takes_a_free_place(local):
    settings = launcher_settings({"name": local.env["RINGLET_NAME"], "interface": "127.0.0.1"}, "test")
    with ThreadPoolExecutor(5) as pool, contextlib.ExitStack() as stack:
        launchers = [
            stack.enter_context(contextlib.closing(Rendezvous(settings, 2, 3, exclusive=True)))
            for _ in range(4)
        ]
        wait_until(lambda: all(len(launcher._states.latest) == 4 for launcher in launchers))
        launches = {launcher: pool.submit(launcher.meet, 1, False) for launcher in launchers}
        wait_until(lambda: sum(launch.done() for launch in launches.values()) == 3)
        (spare,) = [launcher for launcher in launchers if not launches[launcher].done()]
        lost, *survivors = [launcher for launcher in launchers if launcher is not spare]
        assert len(launches[lost].result().machines) == 3

        lost.close()
        for launcher in survivors:
            wait_until(lambda: any(launcher.results(launches[launcher].result()).values()))  # noqa: B023
        again = [pool.submit(launcher.meet, 1, False) for launcher in survivors] + [launches[spare]]
        worlds = [launch.result(60) for launch in again]
        assert sorted(world.rank for world in worlds) == [0, 1, 2]
        assert len({world.master for world in worlds}) == 1

        # The end of this job is not the end of the next one of the same name.
        spare.report(LaunchResult(0, final=True))
        wait_until(survivors[0].final_result)
        successor = stack.enter_context(contextlib.closing(Rendezvous(settings, 2, 3, exclusive=True)))
        wait_until(lambda: any(state.result for state in list(successor._states.latest.values())))
        assert successor.final_result() is None
