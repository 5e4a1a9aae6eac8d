"""A model comes from a stand-in for the hub, and each way in which that fails is called by its name."""

import json
import shutil

import pytest

from tests.finetune import tiny  # isort: skip

import safetensors.numpy
import transformers

from ringlet._models.folder import naming
from ringlet._models.origin import Origin
from tests.finetune.hub import NAME, serving
from tests.finetune.plain import losses
from tests.finetune.test_command import here

QUICK = ["--batch-size", 2, "--lora-rank", 2, "--json"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("model"), max_shard_size="150KB")
    tiny.tokenizer({"default": tiny.CHATML, "tool_use": f"Tools: {tiny.CHATML}"}).save_pretrained(folder)
    return folder


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(model)
        yield hub


@pytest.fixture
def chats(tmp_path):
    return tiny.save_chats(tmp_path / "chats.jsonl", 20)


def read(name=NAME, revision=None):
    """All that a job takes from a model."""
    with naming(name):
        origin = Origin(name, revision)
        with origin.hashing() as hashed:
            # That file says where the tokenizer was loaded from.
            return origin.files(origin.tokenizer()) | {"tokenizer_config.json": None}, hashed()


def test_shapes_and_rows_come_without_the_weights(hub, model):
    origin = Origin(NAME)
    stored = {}
    for shard in model.glob("*.safetensors"):
        stored |= safetensors.numpy.load_file(shard)
    assert {tensor.name: tensor.shape for tensor in origin.listed} == {n: t.shape for n, t in stored.items()}
    table = next(tensor for tensor in origin.listed if "embed" in tensor.name)
    assert origin.read(table.shard, 128, table.offset + 128) == stored[table.name][1].tobytes()
    assert hub.weights_sent() < 8000 and not list(origin.folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("request_", "fault", "complaint"),
    [
        ("* *", 503, r"not serving it \(status 503: Planted\)"),
        ("HEAD *-00002-*", 503, "not serving it"),
        ("GET *-00002-*", 500, "not serving it"),
        ("* chat_template.jinja", 503, "not serving it"),
        ("GET additional_chat_templates", 503, "not serving it"),
        ("GET *.safetensors", "drop", "the connection to the hub failed"),
        ("* *", 403, r"refused access \(status 403: Planted\).*hf auth login"),
        ("HEAD *.safetensors", 403, "refused access"),
        ("HEAD *.safetensors", (403, "GatedRepo"), "it is gated"),
        ("HEAD *-00002-*", (404, "EntryNotFound"), "it lacks 'model-00002"),
        ("HEAD config.json", (404, "EntryNotFound"), "it has no config.json"),
    ],
)
def test_a_failure_of_the_hub_is_named_and_a_later_try_works(hub, model, request_, fault, complaint):
    hub.faults[request_] = [fault]
    with pytest.raises(ValueError, match=f"Cannot use the model {NAME}: .*{complaint}"):
        read()
    hub.faults.clear()
    assert read() == read(str(model))


def test_a_fault_that_passes_is_outlasted(hub, model):
    hub.faults = {"HEAD config.json": [503, None], "GET *.safetensors": ["drop", 503, None]}
    assert read() == read(str(model))


def test_a_mirror_need_not_say_what_it_has_not_found(hub, model):
    hub.faults["* *processor_config.json"] = [404]
    assert read() == read(str(model))


def test_a_wrong_name_or_revision_is_named(hub, model):
    for name, revision, complaint in [
        ("someone/other", None, "no such folder, and the hub has no such model"),
        (NAME, "v9", "no such revision"),
        (str(model), "v9", "--revision is for a model on the hub"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            read(name, revision)


@pytest.mark.parametrize("fault", ["hang", 503])
def test_a_cached_model_asks_a_failing_hub_only_once(hub, monkeypatch, caplog, fault):
    monkeypatch.setattr("ringlet._models.hub.PATIENCE_WITH_CACHE", 0.2)
    first, hub.faults = read(), {"* *": [fault] * 3}
    assert read() == first
    assert len(hub.faults["* *"]) == 2 and "in the cache" in caplog.text


def test_a_model_that_is_only_partly_cached_blames_the_hub(hub):
    Origin(NAME).tokenizer()
    hub.faults["* *"] = [503]
    with pytest.raises(ValueError, match=r"not all of it is in the hub's cache, and .*status 503"):
        read()


def test_an_architecture_is_refused_before_any_weight_is_asked_for(hub, model, chats, tmp_path):
    config = shutil.copytree(model, tmp_path / "other") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"layerdrop": 0.1}))
    hub.publish(config.parent)
    result = here(NAME, chats)
    assert result.exit_code == 1 and "cannot be trained here" in result.stderr
    assert not hub.weights_sent()


def test_a_run_resumes_on_the_commit_that_it_began_with(hub, model, chats, tmp_path):
    other, output = tiny.save_model(tmp_path / "other", seed=1), tmp_path / "out"
    began = hub.publish(model, "v1")
    hub.publish(other)
    command = [NAME, chats, *QUICK, "--revision", "v1", "--output", output]
    assert list(losses(here(*command, "--steps", 1).stdout)) == [1]

    hub.publish(other, "v1")
    assert list(losses(here(*command, "--steps", 2).stdout)) == [2]
    assert json.loads((output / "adapter_config.json").read_text())["revision"] == began
    assert transformers.AutoTokenizer.from_pretrained(output).chat_template.keys() == {"default", "tool_use"}
    assert "differs in the model" in here(*command, "--revision", "main").stderr
