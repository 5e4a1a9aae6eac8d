"""Lets a test say which method compression="auto" uses in each step. Only for a process that it starts."""

from ringlet._training.averaging import chooser, ladder

WHOLE, INT8, ROUNDS, SPARSE = 0, 1, 2, len(ladder.LADDER) - 1


def dictate(place):
    """`place()` gives the rung of the present step."""
    chooser.choose = lambda rungs, *_: min(place(), len(rungs) - 1)
    chooser.Chooser._probe = lambda *_: 1e-9
    ladder.Patience.runs_out = lambda *_, **__: True
