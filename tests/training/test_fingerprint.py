"""What members compare when they meet."""

import os
import random
import sys
import types

import msgspec
import numpy as np
import pytest

from lab import needs_module
from ringlet._training.loop import fingerprint as module
from ringlet._training.loop.fingerprint import Fingerprint, differences, fingerprint

KEY = bytes(32)
SCRIPT = b"#!/home/ada/venv/bin/python\nimport ringlet\n\nLR = 0.1\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives the fingerprint of a process, as another member receives it."""
    monkeypatch.setattr(module, "_program_counts", True)  # A fine-tune in this process turns it off.

    def take(arguments="", script=SCRIPT, settings=None, key=KEY, program="train.py"):
        main = types.ModuleType("__main__")
        if script is not None:
            main.__file__ = tmp_path / "train.py"
            main.__file__.write_bytes(script)
        monkeypatch.setitem(sys.modules, "__main__", main)
        monkeypatch.setattr(sys, "argv", [program, *arguments.split()])
        module._script.cache_clear()
        encoded = msgspec.msgpack.encode(fingerprint([], settings or {}, key, {}))
        module._script.cache_clear()
        return msgspec.msgpack.decode(encoded, type=Fingerprint)

    return take


@pytest.mark.parametrize(
    ("mine", "theirs", "named"),
    [
        ("--lr 0.1 --seed=1 -v", "-v --seed 1 --lr=0.1", None),
        ("--data /home/ada/text.txt out=~/run/", "--data=/Users/ada/work/text.txt out=./run", None),
        ("--local-rank=0 text.txt", "--local-rank 1 ../text.txt", None),
        ("--lr 0.1 --seed 1", "--lr 0.2 --seed 1", "--lr"),
        ("--shift -1", "--shift -2 --full", "--full, --shift"),
        ("--model one/small", "--model other/small", "--model"),
        ("/data/train.txt", "/data/test.txt", "positional"),
        ("", "-a -b -c -d -e -f -g", "-a, -b, -c, -d, -e, 2 more"),
    ],
)
def test_arguments_differ_by_meaning(machine, mine, theirs, named):
    assert differences(machine(mine), machine(theirs)) == ([f"the arguments ({named})"] if named else [])


def test_a_script_differs_by_its_code(machine):
    checked_out = b"\xef\xbb\xbf" + SCRIPT.replace(b"/home", b"/Users").replace(b"\n", b"\r\n").rstrip()
    assert differences(machine(), machine(script=checked_out)) == []
    assert differences(machine(), machine(script=SCRIPT.replace(b"0.1", b"0.2"))) == ["the script"]


def test_notebooks_and_programs_that_share_their_settings_have_nothing_to_compare(machine):
    assert differences(machine("--lr 1"), machine("-f kernel-7.json", script=None)) == []
    inline = [machine(f"--lr {lr}", script=None, program="-c") for lr in (1, 2)]
    assert differences(*inline) == ["the arguments (--lr)"]
    founder = machine("--lr 1")
    module.leave_out_program()
    assert differences(founder, machine("--join", script=b"other")) == []


def test_versions_and_settings_are_named_with_both_values(machine, monkeypatch):
    def with_torch(version, **settings):
        monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(__version__=version))
        return machine(settings=settings)

    mine = with_torch("2.13.0+cpu", lr="0.1")
    assert differences(mine, with_torch("2.13.0+cu128", lr="0.1", newer="True")) == []
    assert differences(mine, with_torch("2.9.1", lr="\x1b[2J")) == [
        "the version of torch (2.9.1 there, 2.13.0 here)",
        r"lr (\x1b[2J there, 0.1 here)",
    ]


def test_values_cannot_be_read_or_guessed_without_the_key(machine):
    ours, guess = (machine("aGVsbG8= --token hunter2", key=key) for key in (KEY, os.urandom(32)))
    assert not any(secret in msgspec.msgpack.encode(ours) for secret in (b"hunter2", b"aGVsbG8", b"LR"))
    assert ours.script != guess.script and not ours.arguments.items() & guess.arguments.items()


class Augmented:
    """Draws from every kind of generator. Only its `noise` cannot be seeded."""

    def __init__(self, seed, home="/home/ada", rounding=0.0):
        import torch

        self.values = np.random.default_rng(seed).standard_normal((100, 50), np.float32) * (1 + rounding)
        self.transforms = [types.SimpleNamespace(rng=np.random.default_rng()), random.Random()]
        self.generator, self.home, self.readers = torch.Generator(), home, set()
        self.generator.seed()

    def __getitem__(self, index):
        import torch

        self.readers.add(os.getpid())
        shift = random.random() + np.random.rand() + self.transforms[0].rng.random()
        shift += self.transforms[1].random() + torch.rand(1) + torch.rand(1, generator=self.generator)
        image = torch.from_numpy(self.values[index]) + shift
        return {"image": image, "noise": os.urandom(8), "path": f"{self.home}/{index}.png"}, index % 2

    def states(self):
        import torch

        own = self.transforms[0].rng.bit_generator.state, self.transforms[1].getstate()
        tensors = [torch.get_rng_state().tolist(), self.generator.get_state().tolist()]
        return own, tensors, random.getstate(), repr(np.random.get_state())


def of_data(dataset, **options):
    import ringlet.torch

    sampler = ringlet.Sampler(100, 4)
    ringlet.torch.DataLoader(dataset, sampler, **options)
    return fingerprint([object(), sampler], {}, KEY, {})


def test_data_is_compared_through_random_augmentation_which_it_does_not_disturb():
    needs_module("torch")
    data, in_workers = Augmented(0), Augmented(0, "/Users/ada", rounding=1e-7)
    before = data.states()
    mine, theirs = of_data(data), of_data(in_workers, num_workers=1)
    assert data.states() == before
    assert differences(mine, theirs) == [] and not in_workers.readers
    assert differences(of_data(Augmented(1)), theirs) == ["the data"]


@pytest.mark.parametrize(
    "example",
    [
        lambda n: f"line {n}",
        lambda n: {"input_ids": [1, n], "mask": None},
        lambda n: (np.float32(n), 1),
        lambda n: types.SimpleNamespace(x=np.array([n])),
    ],
)
def test_other_data_of_the_same_length_differs(example):
    needs_module("torch")
    mine, same, theirs = (of_data([example(n) for n in [*range(99), last]]) for last in (99, 99, 7))
    assert differences(mine, same) == [] and differences(mine, theirs) == ["the data"]
    assert differences(mine, of_data([])) == []  # Its IndexError is for the step that meets it.
