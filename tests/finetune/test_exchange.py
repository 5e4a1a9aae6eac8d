"""Jobs and weights travel between nodes of one process, and from a stand-in for the hub. Peers may lie."""

import contextlib
import dataclasses
import io
import json
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from rich.console import Console

from lab import wait_until

from tests.finetune import tiny  # isort: skip

import safetensors.torch

from ringlet import JoinTimeout, MismatchError, RingletError
from ringlet._finetune import data
from ringlet._finetune.exchange import Exchange, Notice
from ringlet._finetune.job import Job
from ringlet._finetune.meeting import find_group, receive_job
from ringlet._finetune.preparation import prepare
from ringlet._finetune.reporter import Reporter
from ringlet._finetune.spares import Spares
from ringlet._finetune.weights import JobWeights, open_store
from ringlet._group.engine import Engine
from ringlet._models.hub import HubModel
from ringlet._network.security.cluster_key import ClusterKey
from ringlet._node.node import NodeOptions
from ringlet._recipe import Request
from ringlet._settings import Settings
from tests.finetune.hub import NAME, serving

QUIET = Reporter(Console(file=io.StringIO()))
MATRIX = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return tiny.save_model(tmp_path / "model")


@pytest.fixture
def job(folder, tmp_path):
    asked = Request(str(folder), str(tiny.save_chats(tmp_path / "chats.jsonl")))
    return prepare(asked, data.load(asked.data), Settings().terms(), QUIET)[0]


def changed(job, **changes):
    return dataclasses.replace(job, description=msgspec.structs.replace(job.description, **changes))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes a node with a disk of its own."""
    monkeypatch.setenv("RINGLET_KEY", ClusterKey.generate().token())

    class Machine:
        def __init__(self, job=None, folder=None, **settings):
            monkeypatch.setenv("RINGLET_HOME", str(home := tmp_path / f"home-{id(self)}"))
            self.home, settings = home, Settings.resolve(elastic=True, interface="127.0.0.1", **settings)
            self.engine = stack.enter_context(contextlib.closing(Engine(settings, NodeOptions())))
            self.exchange = Exchange(self.engine, Notice(starter=folder is not None))
            if job:
                self.weights = JobWeights(job, open_store(job, folder), self.exchange, QUIET)
                self.exchange.share(job, self.weights.store)
                stack.callback(self.weights.closed.set)

        def held(self):
            return {name for name, tensor in self.weights.tensors.items() if self.weights.store.holds(tensor)}

    with contextlib.ExitStack() as stack:
        yield Machine


def meet(machines, jobs):
    with ThreadPoolExecutor() as pool:
        return [
            pool.submit(find_group, m.engine, m.exchange, j.description, 30)
            for m, j in zip(machines, jobs, strict=True)
        ]


def test_a_machine_takes_the_job_and_only_the_tensors_that_it_asks_for(machine, job, folder):
    machine(job, folder)
    received, _ = receive_job(machine().exchange, 30)
    assert received.to_parts() == job.to_parts()

    joiner = machine(received)
    joiner.weights.fetch([MATRIX])
    assert joiner.held() == {MATRIX}
    assert joiner.weights.read(MATRIX).equal(
        safetensors.torch.load_file(folder / "model.safetensors")[MATRIX]
    )

    # A copy that was damaged on its disk is fetched again.
    (copy,) = joiner.home.glob("models/*/*")
    copy.write_bytes(bytes(copy.stat().st_size))
    later = JobWeights(received, open_store(received, None), joiner.exchange, QUIET)
    later.fetch([MATRIX])
    assert later.read(MATRIX).equal(safetensors.torch.load_file(folder / "model.safetensors")[MATRIX])


def test_weights_that_do_not_match_their_digest_are_not_kept(machine, job, folder):
    liar, joiner = machine(job, folder), machine(job, stall_timeout=1)
    liar.exchange.read = lambda entry: bytes(entry.nbytes)
    wait_until(joiner.engine.node.connected)
    with pytest.raises(RingletError, match=r"No machine gave .* does not match its digest"):
        joiner.weights.fetch([MATRIX])
    assert not list(joiner.home.glob("models/*/*"))


def test_each_tensor_gets_a_second_holder_and_again_after_a_loss(machine, job, folder):
    starter, *others = machines = [machine(job, folder, size=3), machine(job, size=3), machine(job, size=3)]
    for meeting in meet(machines, [job] * 3):
        meeting.result()
    for other in others:
        Spares(other.weights, other.exchange, QUIET).start(wait=30)
    assert others[0].held() | others[1].held() == starter.held()
    assert all(other.held() < starter.held() for other in others)

    starter.engine.close()
    wait_until(lambda: others[0].held() == others[1].held() == starter.held())


def test_machines_with_different_jobs_say_how_they_differ(machine, job, folder):
    jobs = [job, changed(job, recipe=msgspec.structs.replace(job.description.recipe, steps=7))]
    for meeting in meet([machine(each, folder, size=2) for each in jobs], jobs):
        with pytest.raises(MismatchError, match="differs in --steps"):
            meeting.result()


def test_machines_that_all_wait_for_a_job_say_so(machine):
    _, waiting = machine(), machine()
    wait_until(waiting.engine.node.connected)
    with pytest.raises(JoinTimeout, match="with no job either"):
        receive_job(waiting.exchange, 0.1)


def test_a_replaced_file_is_named_on_its_own_machine_and_on_the_others(machine, job, folder, tmp_path):
    starter, joiner = machine(job, folder, stall_timeout=0.5), machine(job, stall_timeout=0.5)
    wait_until(joiner.engine.node.connected)
    (tiny.save_model(tmp_path / "other", seed=1) / "model.safetensors").replace(folder / "model.safetensors")
    for each in joiner, starter:
        with pytest.raises(RingletError, match=r"model\.safetensors was changed or replaced"):
            each.weights.fetch([MATRIX])
    with pytest.raises(RingletError, match="was changed or replaced"):
        starter.weights.read("model.embed_tokens.weight")


def test_a_machine_takes_single_tensors_from_the_hub(machine, job, folder, tmp_path, monkeypatch):
    with serving(monkeypatch, tmp_path / "cache") as hub:
        joiner = machine(changed(job, hub=HubModel(NAME, hub.publish(folder))))
        joiner.weights.fetch([MATRIX])
        assert hub.requests == [("GET", "model.safetensors", 64 * 32 * 4)]
        Spares(joiner.weights, joiner.exchange, QUIET).start(wait=30)
    assert joiner.held() == {MATRIX} and joiner.exchange.notice.reaches_hub


def test_a_peers_job_cannot_name_a_path_or_code(job):
    def sent(**parts):
        return Job.from_parts(job.to_parts() | parts)

    tensors = [
        msgspec.structs.replace(tensor, shard="../x.safetensors") for tensor in job.description.tensors
    ]
    for bad in changed(job, tensors=tensors), changed(job, hub=HubModel("a/../../b", "a" * 40)):
        with pytest.raises(msgspec.ValidationError):
            Job.from_parts(bad.to_parts())
    for name in "../.bashrc", "additional_chat_templates/../../x.jinja":
        with pytest.raises(ValueError, match="is not one of a model's files"):
            sent(**{name: b""})
    with pytest.raises(ValueError, match="do not belong together"):
        sent(training=job.validation.to_bytes())

    code = {
        "auto_map": {"AutoModel": "x.Y"},
        "_attn_implementation_internal": "a/b",
        "attn_implementation": "a/b",
    }
    hostile = {
        name: json.dumps(json.loads(job.files[name]) | code).encode()
        for name in job.files
        if "config" in name
    }
    assert len(hostile) == 3 and sent(**hostile).files == job.files
