"""Only answers are trained on, whatever the chat template, and nothing is cut or dropped in silence."""

import numpy as np
import pytest

from ringlet._finetune.data import Source, encoding
from ringlet._finetune.data.examples import IGNORED, Examples
from ringlet._finetune.data.records import Text
from ringlet._finetune.data.rows import BadData
from tests.finetune import tiny
from tests.finetune.encoded import encode

TURNS = [
    ("system", "be red"),
    ("user", "cat?"),
    ("assistant", "dog"),
    ("user", "dog"),
    ("assistant", "café here"),
]
CHAT = {"messages": [{"role": role, "content": content} for role, content in TURNS]}
# As Qwen3's: only the last answer has its reasoning.
THINKING = tiny.CHATML.replace(
    "{{ m.content }}", "{{ '<think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
)
# As Mistral's: the system message goes into the user's turn, but only if that is the last.
MOVING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]{{ messages[0].content if loop.last }}"
    "{{ m.content }}[/INST]{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
)


def texts(examples, tokenizer):
    """The whole of each example, and the part that is trained on."""
    return [
        (tokenizer.decode(ids), tokenizer.decode(labels[labels != IGNORED])) for ids, labels in examples.all()
    ]


def test_the_mask_is_that_of_a_template_with_generation_markers():
    turn = "{{ m.content }}<|end|>{{ '\\n' }}"
    marked = tiny.CHATML.replace(
        "{{ m.content }}<|end|>\n",
        f"{{% if m.role == 'assistant' %}}{{% generation %}}{turn}{{% endgeneration %}}"
        f"{{% else %}}{turn}{{% endif %}}",
    )
    expected = tiny.tokenizer(marked).apply_chat_template(CHAT["messages"], return_assistant_tokens_mask=True)
    assert 0 < sum(expected["assistant_masks"]) < len(expected["input_ids"])
    for template in tiny.CHATML, marked:
        (example,) = encode([CHAT], tiny.tokenizer(template)).training.all()
        assert example.input_ids.tolist() == expected["input_ids"]
        assert (example.labels != IGNORED).tolist() == expected["assistant_masks"]


@pytest.mark.parametrize(
    ("template", "answers"),
    [
        (THINKING, ["<think>dog<|end|>\n", "<think>café here<|end|>\n"]),
        (MOVING, ["dog<|end|>", "café here<|end|>"]),
        (None, [" dog<|end|>\n café here<|end|>\n"]),
    ],
    ids=["rewrites earlier turns", "rewrites the prompt", "none"],
)
def test_other_templates_train_on_the_answers_alone(template, answers):
    tokenizer = tiny.tokenizer(template, bos=True)
    dataset = encode([CHAT], tokenizer)
    found = texts(dataset.training, tokenizer)
    assert [trained for _, trained in found] == answers
    prompt = tokenizer.apply_chat_template(CHAT["messages"][:-1], tokenize=False, add_generation_prompt=True)
    assert found[-1][0].startswith(prompt)
    assert found[-1][0].count("<|begin|>") == (template is None)
    assert len(dataset.notes) == 1


def test_text_and_a_bare_completion_get_the_tokenizers_beginning_and_an_end():
    tokenizer = tiny.tokenizer(None, bos=True)
    pair = encode([{"prompt": "cat:", "completion": " dog"}], tokenizer)
    assert texts(pair.training, tokenizer) == [("<|begin|>cat: dog<|end|>", " dog<|end|>")]
    assert texts(encode([{"text": "cat"}], tokenizer).training, tokenizer) == [
        ("<|begin|>cat<|end|>", "cat<|end|>")
    ]
    assert tokenizer.chat_template is None


def test_a_text_file_is_cut_into_windows_that_lose_nothing(monkeypatch):
    monkeypatch.setattr(encoding, "_PIECE", 50)
    tokenizer, text = tiny.tokenizer(bos=True), "\n".join(f"{number} red cats" for number in range(100))
    dataset = encode(Source([Text("", text, running=True)], [], []), tokenizer, max_length=16)
    windows = [trained for part in dataset[:2] for _, trained in texts(part, tokenizer)]
    assert dataset.training.longest == 16 and len(dataset.validation) > 0
    assert sorted("".join(windows)) == sorted(text + "<|end|>")


def test_what_is_cut_or_dropped_is_counted_and_placed():
    long = "cat " * 40
    pairs = [("a", "b"), ("a", "c"), ("a", "d"), ("a", long), (long, "b"), ("a", " "), ("", "b")]
    dataset = encode([{"prompt": p, "completion": c} for p, c in pairs], tiny.tokenizer(), max_length=20)
    assert (len(dataset.training), len(dataset.validation), dataset.cut, dataset.dropped) == (3, 1, 1, 3)
    assert [note[note.index("(") :] for note in dataset.notes] == ["(line 4)", "(line 5)", "(line 6, line 7)"]
    with pytest.raises(BadData, match=r"nothing is left to train on: .*--max-length 20"):
        encode([{"prompt": long, "completion": "b"}], tiny.tokenizer(), max_length=20)
    with pytest.raises(BadData, match="line 1: the model's chat template refuses it: no system"):
        encode([CHAT], tiny.tokenizer("{{ raise_exception('no system') }}"))


def test_tokens_do_not_depend_on_the_day():
    tokenizer = tiny.tokenizer("{{ strftime_now('%Y-%m-%d') }}" + tiny.CHATML)
    assert texts(encode([CHAT], tokenizer).training, tokenizer)[0][0].startswith("2025-01-01")


def test_each_pass_uses_every_example_once_and_none_that_is_held_out():
    tokenizer = tiny.tokenizer()
    dataset = encode([{"text": f"row {number}"} for number in range(40)], tokenizer)
    training, held = Examples.from_bytes(dataset.training.to_bytes()), dataset.validation.all()
    drawn = [tokenizer.decode(ids) for step in range(19) for ids, _ in training.batch(step, 4, seed=1)]
    expected = {f"row {number}<|end|>" for number in range(40)} - {tokenizer.decode(ids) for ids, _ in held}
    assert len(held) == 2 and sorted(drawn[:38]) == sorted(drawn[38:]) == sorted(expected)
    assert drawn[:38] != drawn[38:]
    assert not np.array_equal(
        training.batch(0, 1, seed=1)[0].input_ids, training.batch(0, 1, seed=2)[0].input_ids
    )
