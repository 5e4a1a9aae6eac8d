"""Under any chat template, an answer follows the prompt of inference, is trained whole, and ends."""

import json

import pytest

from ringlet._finetune.data import chat as rendering
from ringlet._finetune.data.rows import BadData
from ringlet._finetune.data.stopping import Stopping
from ringlet._finetune.data.template import Template
from tests.finetune import tiny
from tests.finetune.encoded import TEMPLATES, chat, encode, family, shown, source

BOAT = {"type": "object", "properties": {"boat": {"type": "string", "description": "Its name."}}}
TOOLS = [{"type": "function", "function": {"name": "sailing", "description": "Looks.", "parameters": BOAT}}]
CALL = {"id": "call_1", "function": {"name": "sailing", "arguments": '{"boat": "Alder"}'}}
QUESTION, ANSWER = chat("When?", "Noon.")
CALLING = [
    QUESTION,
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": "twelve"},
    ANSWER,
]
# Each row, what its prompts must hold, and what each of its answers must.
ROWS = [
    ({"messages": chat("When?", "Noon.", "Where?", "Quay.")}, ["When?", "Where?"], [["Noon."], ["Quay."]]),
    ({"messages": chat("When?", "Noon.", system="Be brief.")}, ["Be brief.", "When?"], [["Noon."]]),
    ({"messages": [QUESTION, ANSWER | {"reasoning_content": "Tides."}]}, ["When?"], [["Tides.", "Noon."]]),
    ({"messages": chat("When?", "<think>\nTides.\n</think>\n\nNoon.")}, ["When?"], [["Tides.", "Noon."]]),
    ({"messages": CALLING, "tools": TOOLS}, ["When?", "twelve"], [["sailing", "Alder"], ["Noon."]]),
]
# These name `tool_calls`, but write none beside an empty `content`.
BROKEN_CALLS = ("deepseek_r1_distill", "deepseekv3_v3", "mistral_v2")


@pytest.mark.parametrize("name", sorted(path.stem for path in TEMPLATES.glob("*.jinja")))
def test_every_template_of_trl(name):
    tokenizer, stops = family(name)
    ends = (*tokenizer.convert_ids_to_tokens(stops), tokenizer.eos_token, "<|end|>", "</s>")
    for row, asked, answered in ROWS:
        try:
            dataset = encode([row], tokenizer, stops)
        except BadData as refusal:
            assert "tools" in row and "tool" in str(refusal)
            assert "tool_calls" not in tokenizer.chat_template or name.startswith(BROKEN_CALLS)
            continue
        examples = shown(dataset.training, tokenizer)
        answers = [answer for example in examples for answer in example.answers]
        assert all(part in "".join(examples[-1].prompts) for part in asked)
        for answer, parts in zip(answers, answered, strict=True):
            assert all(answer.count(part) >= 1 for part in parts) and answer.rstrip().endswith(ends)
            assert not any(part in answer for part in [*asked, '\\"', "{'"])
        assert all(
            ids[-1] in stops or text.rstrip().endswith(ends)
            for (ids, _), (text, *_) in zip(dataset.training.all(), examples, strict=True)
        )

    # The tokens before the last answer are those that a chat with the result will give.
    messages = ROWS[0][0]["messages"][:-1]
    if not name.startswith(("idefics", "smolvlm", "llava")) and "strftime_now" not in tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        ids, labels = encode([ROWS[0][0]], tokenizer, stops).training.all()[-1]
        assert ids[: len(prompt)].tolist() == prompt and labels[len(prompt) - 1] < 0 <= labels[len(prompt)]


@pytest.mark.parametrize(
    ("name", "answer", "note"),
    [
        ("deepseek_r1_distill", "Tides.\n</think>\n\nNoon.", None),
        ("gptoss", "<|channel|>analysis<|message|>Tides.<|end|>", None),
        ("qwen3_5_nothink", "Tides.\n</think>\n\nNoon.", "enable_thinking=True"),
        ("smollm2", "<think>\nTides.\n</think>\n\nNoon.", "<think> tags"),
    ],
)
def test_reasoning_is_written_as_the_model_writes_it(name, answer, note):
    dataset = encode([ROWS[2][0]], *family(name))
    assert shown(dataset.training, family(name)[0])[0].answers[0].startswith(answer)
    assert [note in said for said in dataset.notes if "row was" in said] == [True] * bool(note)


@pytest.mark.parametrize(
    ("name", "row", "complaint"),
    [
        ("qwen3", ROWS[2][0] | {"chat_template_kwargs": {"enable_thinking": False}}, "the reasoning"),
        ("smollm2", {"messages": chat("When?", "Noon."), "tools": TOOLS}, "--columns ignore=tools"),
        ("llama3_1", {"messages": [QUESTION, ANSWER | {"tool_calls": [CALL]}]}, "text beside a tool call"),
        ("phi3", {"messages": [QUESTION, CALLING[2], ANSWER]}, "the tool's result"),
    ],
)
def test_what_a_template_would_lose_is_refused_by_name(name, row, complaint):
    with pytest.raises(BadData, match=f"line 1: the model's chat template .*{complaint}"):
        encode([row], *family(name))


def test_a_line_break_that_ends_the_prompt_stays_a_token_of_its_own():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["\n\n"])
    (ids, labels), messages = encode([{"messages": chat("a", "\nb")}], tokenizer).training[0], chat("a")
    assert (
        ids[labels < 0].tolist()
        == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    assert tokenizer.decode(ids[labels >= 0]) == "\nb<|end|>\n"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "<|start|>user\na<|end|>\n<|start|>assistant\n", "completion": "b"},
        {"prompt": "<|begin|><|start|>user\na<|end|>\n<|start|>assistant\n", "completion": "b<|end|>\n"},
        {"prompt": "<|begin|>a", "completion": "b<|end|>"},
        {"text": "<|begin|><|start|>user\na<|end|>\n<|start|>assistant\nb<|end|>\n"},
    ],
)
def test_nothing_is_templated_begun_or_ended_twice(row):
    tokenizer = tiny.tokenizer("{{ bos_token }}" + tiny.CHATML, bos=True)
    (example,) = shown(encode([row], tokenizer).training, tokenizer)
    assert example.text == tokenizer.apply_chat_template(chat("a", "b"), tokenize=False)


def long_chat(turns):
    return {"messages": chat(*(f"cat {number}" for number in range(2 * turns)), system="Be brief.")}


@pytest.mark.parametrize("name", ["phi3", "phi4_mini", "glm4moe", "llama3_1_v2"])
def test_ten_turns_are_one_example(name):
    (example,) = shown(encode([long_chat(10)], *family(name)).training, family(name)[0])
    assert [f"cat {2 * turn + 1}" in answer for turn, answer in enumerate(example.answers)] == [True] * 10


@pytest.mark.parametrize("name", ["smollm2", "phi3", "gemma3", "glm4moe", "qwen3", "mistral_nemo", "gptoss"])
def test_a_long_chat_gives_the_same_examples_when_every_prefix_is_rendered(name, monkeypatch):
    quick = encode([long_chat(12)], *family(name)).training
    monkeypatch.setattr(rendering, "_WINDOW", None)
    assert quick.digest() == encode([long_chat(12)], *family(name)).training.digest()


@pytest.mark.parametrize(("name", "max_length"), [("smollm2", 10**6), ("phi3", 10**6), ("qwen3", 200)])
def test_the_cost_of_a_chat_grows_no_faster_than_its_length(name, max_length, monkeypatch):
    rendered, render = [], Template.render
    monkeypatch.setattr(
        Template, "render", lambda s, c, m, *a, **k: rendered.append(len(m)) or render(s, c, m, *a, **k)
    )
    encode([long_chat(200)], *family(name), max_length=max_length)
    assert sum(rendered) < 25 * 200


def test_an_answer_ends_in_a_token_that_the_model_can_learn_and_stops_on():
    def answers(tokenizer, **options):
        dataset = encode([ROWS[0][0]], tokenizer, **options)
        return [answer for example in shown(dataset.training, tokenizer) for answer in example.answers]

    base = tiny.tokenizer()
    base.eos_token = "<|begin|>"
    assert answers(base) == ["Noon.<|begin|>", "Quay.<|begin|>"]
    assert answers(base, stops=[2]) == ["Noon.<|end|>\n", "Quay.<|end|>\n"]
    unlearnt = tiny.tokenizer()
    assert answers(unlearnt, learnable=lambda token: token != 2) == ["Noon.<|begin|>", "Quay.<|begin|>"]
    assert unlearnt.eos_token == "<|begin|>"


def test_the_token_that_opens_the_next_turn_joins_the_stop_tokens():
    tokenizer, _ = family("glm4moe")
    stopping = Stopping(tokenizer, (), lambda _: True)
    (passage,), _ = rendering.Renderer(tokenizer, stopping, 100).passages(source([ROWS[0][0]]).training[0])
    assert passage.text.endswith("Quay.<|user|><|endoftext|>")
    assert set(tokenizer.convert_ids_to_tokens(stopping.ids)) == {"<|user|>", "<|endoftext|>"}


def test_calls_are_given_as_objects_unless_the_template_wants_text():
    for name in "qwen2_5", "deepseekv3", "mistral_nemo":
        dataset = encode([ROWS[4][0]], *family(name))
        assert json.dumps({"boat": "Alder"}) in shown(dataset.training, family(name)[0])[0].answers[0]
