"""Streams keep their place through restarts and changes of members. The programs are those of the docs."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ringlet
from lab import needs_module, wait_until
from tests.docs.blocks import block_with

LINES = [f"{part} {line}" for part in range(4) for line in range(11)]
# The members here are threads, and two must not import `datasets` or load from it at once.
SETTING_UP = threading.Lock()


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    needs_module("torch", "torchdata", "datasets")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    Path("corpus").mkdir()
    for part in range(4):
        Path(f"corpus/{part}.txt").write_text("".join(f"{line}\n" for line in LINES[11 * part :][:11]))


class Leave(Exception):
    pass


def member(recipe, count, read, in_step=lambda index, group: None, **settings):
    """Runs a block of the docs for `count` steps. `read` gets the step, the rank and the lines of each."""
    import torch

    import ringlet.torch

    with ringlet.join(**settings) as group, contextlib.ExitStack() as setting_up:
        model, steps = torch.nn.Linear(2, 1), group.steps
        model.register_forward_hook(lambda module, inputs, output: output.square().mean())

        def fewer_steps(_, *state, **options):
            setting_up.close()
            return steps(count, *state, **options)

        group.steps = fewer_steps

        def tokenize(lines):
            in_step(index := variables["step"].index, group)
            read.append((index, group.rank, group.size, lines))
            return torch.tensor([[float(word) for word in line.split()] for line in lines])

        variables = {"ringlet": ringlet, "group": group, "model": model, "tokenize": tokenize}
        variables["optimizer"] = torch.optim.SGD(model.parameters(), 1e-3)
        variables["averager"] = ringlet.torch.Averager(model, group)
        setting_up.enter_context(SETTING_UP)
        exec(block_with("docs/guides/loop.md", recipe).source, variables)


def test_each_member_goes_on_in_its_own_part_after_a_restart(caplog):
    read = []
    with ThreadPoolExecutor() as pool:
        for count in (2, 3, 7):
            members = [pool.submit(member, "Local(loader)", count, read, size=2) for _ in range(2)]
            assert [each.exception() for each in members] == [None, None]
    for rank in range(2):
        own = itertools.cycle([line for line in LINES if int(line[0]) % 2 == rank])
        found = [line for _, reader, _, lines in sorted(read) if reader == rank for line in lines]
        assert found == list(itertools.islice(own, 7 * 8))
    assert all("resuming at" in message for message in caplog.messages)
    member("Local(loader)", 8, read := [], size=1)
    assert read[0][-1] == LINES[:8] and "is in part 0 of 2. The stream stays" in caplog.text


def test_one_stream_is_read_once_while_members_come_and_go(caplog):
    read, left = [], threading.Event()

    def stay(index, group):
        if not left.is_set():
            left.wait(0.05)
        elif group.size == 1:
            raise Leave

    def visit(index, group):
        if sum(size == 2 for _, _, size, _ in read) >= 6:
            left.set()
            raise Leave

    with ThreadPoolExecutor() as pool:
        first = pool.submit(member, "for all members", 10**6, read, stay, size=1, elastic=True)
        wait_until(lambda: len(read) > 2 or first.done())
        second = pool.submit(member, "for all members", 10**6, read, visit, elastic=True)
        error = second.exception()
        left.set()
        assert type(error) is type(first.exception()) is Leave
    assert {(rank, size) for _, rank, size, _ in read} == {(0, 1), (0, 2), (1, 2)}
    for index, rank, size, lines in read:
        assert lines == [LINES[(12 * index + n) % len(LINES)] for n in range(rank, 12, size)]
    assert "same job" not in caplog.text


def text_stream():
    import datasets

    return datasets.load_dataset("text", data_files="corpus/*.txt", split="train", streaming=True)


def run(stream, batches, count, checkpoint="runs"):
    with ringlet.join(size=1) as group:
        steps = group.steps(count, {"stream": ringlet.Local(stream)}, checkpoint=checkpoint)
        return [next(batches)["text"] for _ in steps]


@pytest.mark.parametrize(("workers", "epochs"), [(None, False), (0, False), (0, True), (2, True)])
def test_restarts_change_nothing_in_this_pass_or_later_ones(workers, epochs):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def start():
        stream = text_stream()
        source = stream if workers is None else StatefulDataLoader(stream, 8, num_workers=workers)

        def passes():
            for _ in range(5):
                yield from source
                stream.set_epoch(stream.epoch + epochs)

        return source, passes()

    # After step 4 one worker has not been read since its load.
    counts = (3, 50) if workers is None else (3, 4, 8, 15)
    assert [batch for count in counts for batch in run(*start(), count)] == run(*start(), counts[-1], None)


@pytest.mark.parametrize(("workers", "source"), [(None, "files"), (None, "code"), (0, "code"), (2, "files")])
def test_restarts_lose_nothing_of_a_shuffle_buffer(workers, source):
    import datasets
    from torchdata.stateful_dataloader import StatefulDataLoader

    def lines(parts):
        yield from ({"text": line} for line in LINES if int(line[0]) in parts)

    def start():
        made = datasets.IterableDataset.from_generator(lines, gen_kwargs={"parts": [0, 1, 2, 3]})
        stream = (text_stream() if source == "files" else made).shuffle(seed=1, buffer_size=10)
        reader = stream if workers is None else StatefulDataLoader(stream, 8, num_workers=workers)

        def passes():
            for epoch in range(stream.epoch, 5):
                stream.set_epoch(epoch)
                yield from reader

        return reader, passes()

    counts = (3, 4, 44, 50, 60) if workers is None else (1, 6, 8)
    assert [batch for count in counts for batch in run(*start(), count)] == run(*start(), counts[-1], None)


def test_a_stream_shuffled_without_a_seed_is_warned_of(caplog):
    for count in (2, 4):
        run(stream := text_stream().shuffle(buffer_size=10), iter(stream), count)
    assert "Give `shuffle` a seed" in caplog.text


def test_a_position_that_moves_only_in_workers_is_warned_of(caplog):
    import torch

    stream = text_stream()
    run(stream, iter(torch.utils.data.DataLoader(stream, num_workers=1)), 2)
    assert "The position of stream has not moved" in caplog.text


def test_shards_outside_a_local_are_warned_of(caplog):
    class Shard:
        def __init__(self, number):
            self.place = {"shard": number}

        def __iter__(self):
            return itertools.count()

        def state_dict(self):
            return self.place

        def load_state_dict(self, place):
            self.place = place

    def found():
        with ringlet.join(size=2) as group:
            list(group.steps(1, {"stream": Shard(group.rank)}))

    with ThreadPoolExecutor() as pool:
        for each in [pool.submit(found) for _ in range(2)]:
            each.result()
    assert caplog.text.count("the start of state['stream'] (all will read the same data") == 2
