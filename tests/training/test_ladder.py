"""The rule of compression="auto", on figures alone."""

import random

import numpy as np
import pytest
from click.testing import CliRunner

import ringlet
from ringlet._cli import main
from ringlet._training.averaging.ladder import (
    ACTIVATIONS,
    LADDER,
    LONGEST_WAIT,
    Patience,
    Timing,
    Traffic,
    choose,
)

# 13 MB of gradients, and a step of 0.3 s.
MODEL = Traffic((65_536,) * 50, 32, 2)


def timing(mbits, step=0.3):
    return Timing(step, 2 / 3 * step, step, 8e-6 / mbits)


@pytest.mark.parametrize(
    ("mbits", "method", "rounds"),
    [
        (1000, None, False),
        (300, "int8", False),
        (100, "int8", True),
        (5, "sparse", True),
        (0.01, "sparse", True),
    ],
)
def test_the_mildest_method_that_hides_the_transfer(mbits, method, rounds):
    rung = LADDER[choose(LADDER, MODEL, timing(mbits))]
    assert (rung.compression and rung.compression.method, rung.steps > 1) == (method, rounds)


def test_what_else_the_choice_depends_on():
    assert choose(LADDER, MODEL, timing(100, step=3)) == 0
    assert choose(LADDER, MODEL._replace(members=1), timing(0.01)) == 0
    assert choose(LADDER, MODEL._replace(members=8), timing(800)) == 1
    assert choose(LADDER, MODEL, timing(800)) == 0
    # One array cannot be spread over a round.
    assert choose(LADDER, MODEL, timing(50)) == 2
    assert choose(LADDER, MODEL._replace(sizes=(sum(MODEL.sizes),)), timing(50)) > 2
    # bf16 saves nothing of bfloat16.
    assert choose(ACTIVATIONS, MODEL, timing(500)) == 1
    assert choose(ACTIVATIONS, MODEL._replace(bits=16), timing(250)) == 2


@pytest.mark.parametrize("mbits", np.geomspace(1, 2000, 40))
def test_a_link_that_wavers_by_a_tenth_changes_the_method_once_at_most(mbits):
    noise, places = random.Random(0), [choose(LADDER, MODEL, timing(mbits))]
    for _ in range(100):
        places.append(choose(LADDER, MODEL, timing(mbits * noise.uniform(0.9, 1.1)), places[-1]))
    assert np.count_nonzero(np.diff(places)) <= 1


def probes(doubts, sure=False):
    patience = Patience()
    return [n for n, doubt in enumerate(doubts, 1) if patience.runs_out(1.0, doubt=doubt, sure=sure)]


def test_the_link_is_measured_soon_after_a_change_and_seldom_otherwise():
    assert probes([True] * 100) == [2, 6, 14, 30, 60, 90]
    assert probes([True, False] * 10) == []
    assert probes([False] * 100) == [LONGEST_WAIT * n for n in (1, 2, 3)]
    assert probes([False] * 100, sure=True) == []
    assert probes([True] * 30 + [False] * 30 + [True] * 2)[-1] == 62


def test_calls_that_cannot_choose_say_which_can():
    x = np.ones(4)
    with ringlet.join(size=1) as group:
        for call in (
            lambda: ringlet.Compression("auto"),
            lambda: group.all_reduce(x, compression="auto"),
            lambda: ringlet.DiLoCo(x, group, compression="auto"),
        ):
            with pytest.raises(ValueError, match=r'"auto" to ringlet\.torch\.Averager'):
                call()
    result = CliRunner().invoke(main, ["run", "--backend", "ringlet", "--compression", "auto", "--", "true"])
    assert result.exit_code == 2 and "ringlet.transformers.elastic" in result.output
