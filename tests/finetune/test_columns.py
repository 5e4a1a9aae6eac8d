"""Every column is used, named as unused, or stops the command with the option that settles it."""

import json
import re
import shlex

import pytest

from ringlet._finetune import data


@pytest.fixture
def load(tmp_path):
    def load(*rows, **options):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return data.load(str(tmp_path / "a.jsonl"), **options)

    return load


def story(record):
    """Each message as the first letter of its role, a capital if it is trained on, and its text."""
    return [
        (message["role"][0].upper() if index in record.answers else message["role"][0])
        + ":"
        + message["content"]
        for index, message in enumerate(record.messages)
    ]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


Q, A, BAD = say("user", "q"), say("assistant", "a"), say("assistant", "bad")
SHAPES = {
    "dolly": ({"instruction": "q", "context": "c", "response": "a", "category": "qa"}, "u:q\n\nc", "A:a"),
    "orca": ({"id": "n.1", "system_prompt": "s", "question": "q", "response": "a"}, "s:s", "u:q", "A:a"),
    "math": ({"problem": "q", "solution": "so 4", "answer": "4", "level": 2}, "u:q", "A:so 4"),
    "boolq": ({"question": "q", "passage": "p", "answer": True}, "u:q\n\np", "A:true"),
    "rendered too": ({"instruction": "q", "output": "a", "text": "### q ### a"}, "u:q", "A:a"),
    "no robots": ({"prompt": "q", "prompt_id": "f3", "messages": [Q, A]}, "u:q", "A:a"),
    "squad 2": ({"question": "q", "answers": {"text": [], "answer_start": []}}, "u:q", "a:"),
    "list answer": ({"input": "q", "target": ["x", 1]}, "u:q", 'A:["x", 1]'),
    "history": ({"query": "q", "response": "a", "history": [["x", "y"]]}, "u:x", "a:y", "u:q", "A:a"),
    "capybara": ({"conversation": [{"output": "a", "input": "q"}], "num_turns": 1}, "u:q", "A:a"),
    "lima": ({"conversations": ["q", "a"], "source": "wiki"}, "u:q", "A:a"),
    "gemini": ({"messages": [Q, {"role": "model", "parts": [{"text": "a"}]}]}, "u:q", "A:a"),
    "two systems": ({"system": "s", "messages": [say("system", "t"), Q, A]}, "s:s\n\nt", "u:q", "A:a"),
    "masked": ({"messages": [Q, BAD | {"masked": True}, Q, A | {"train": 1}]}, "u:q", "a:bad", "u:q", "A:a"),
    "unweighted": ({"messages": [Q, BAD | {"loss_weight": 0.0}]}, "u:q", "a:bad"),
    "vertex": ({"systemInstruction": {"parts": [{"text": "s"}]}, "contents": [Q, A]}, "s:s", "u:q", "A:a"),
    "spans": ({"question": "q", "answers": [{"text": "a", "answer_start": 3}]}, "u:q", "A:a"),
    "switch": ({"input": [Q], "output": "a", "reasoning": "on", "system": "on"}, "s:on", "u:q", "A:a"),
    "labelled": ({"messages": [Q, BAD | {"label": False}]}, "u:q", "a:bad"),
    "glaive": (
        {"system": "SYSTEM: s", "chat": "USER: q\n\n\nASSISTANT: f <|endoftext|>\n\n\nFUNCTION RESPONSE: r"},
        *("s:s", "u:q", "A:f", "t:r"),
    ),
    "kto": ({"prompt": [Q], "completion": [BAD], "label": False}, "u:q", "a:bad"),
}
PREFERENCES = {
    "pairs": {"question": "q", "chosen": "a", "rejected": "bad"},
    "messages": {"prompt": [Q], "chosen": [A], "rejected": [BAD]},
    "whole chats": {"chosen": [Q, A], "rejected": [Q, BAD], "score_chosen": 8},
    "ultrafeedback": {"prompt": "q", "chosen": [Q, A], "rejected": [Q, BAD], "messages": [Q, A]},
    "openai": {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [BAD]},
    "split transcripts": {"prompt": "\n\nHuman: q\n\nAssistant:", "chosen": "a", "rejected": "bad"},
    "transcripts": {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: bad"},
}


@pytest.mark.parametrize("name", SHAPES)
def test_the_usual_shapes(load, name):
    row, *expected = SHAPES[name]
    source = load(row)
    assert story(source.training[0]) == expected
    assert all(f"`{column.lower()}`" in source.notes[0] for column in row)
    assert not any("reasoning_content" in message for message in source.training[0].messages)


@pytest.mark.parametrize("name", PREFERENCES)
def test_preferences_train_the_chosen_answer_and_keep_the_other(load, name):
    (record,) = load(PREFERENCES[name]).training
    assert (story(record), record.rejected) == (["u:q", "A:a"], [BAD])


@pytest.mark.parametrize(
    ("column", "row", "expected"),
    [
        ("choices", {"question": "q", "choices": ["x", "y"], "answer": 1}, ['u:q\n\n["x", "y"]', "A:1"]),
        ("text", {"instruction": "q", "text": "c", "output": "a"}, ["u:q\n\nc", "A:a"]),
        ("source", {"instruction": "q", "source": "c " * 20, "output": "a"}, ["u:q\n\n" + "c " * 20, "A:a"]),
        ("hint", {"messages": [Q, A, Q, A], "hint": "c"}, ["u:q\n\nc", "A:a", "u:q", "A:a"]),
        ("data", {"id": 1, "data": ["q", "a"]}, ["u:q", "A:a"]),
        ("query", {"db_id": "farm", "query": "a", "question": "q"}, ["u:q", "A:a"]),
        (
            "a",
            {"input": "q", "A": "x", "B": "y", "C": "z", "target": "B"},
            ["u:q\n\nA. x\n\nB. y\n\nC. z", "A:B"],
        ),
        ("label", {"prompt": "q 0", "completion": "a", "label": 0}, ["u:q 0", "a:a"]),
        ("answer", {"problem": "q", "solution": "a", "answer": "b"}, ["u:q", "A:b"]),
        ("the mood", {"text": "q", "the mood": "glad", "id": 1}, ["u:q", "A:glad"]),
        ("category", {"text": "q", "category": "news"}, ["u:q", "A:news"]),
        ("record", {"id": 1, "sentence": "q", "record": {"x": 1}}, ["u:q", 'A:{"x": 1}']),
    ],
)
def test_a_column_that_could_matter_stops_the_command_with_advice_that_works(load, column, row, expected):
    with pytest.raises(ValueError, match=f"`{column}`") as refusal:
        load(*[row] * (1 + (column == "data")))  # Alone, that row would seem to wrap a list of rows.
    options = re.findall(r"--columns ('[^']*'|[\w=,]+)", str(refusal.value))
    sources = [load(row, row, columns=shlex.split(option)[0]) for option in options]
    assert story(sources[0].training[0]) == expected
    assert all(f"`{column}`" in source.notes[0].partition("Not used")[2] for source in sources[1:])


def test_a_column_is_seen_though_only_a_late_row_has_it(load):
    row = {"prompt": "q", "completion": "a"}
    with pytest.raises(ValueError, match="`images`"):
        load(*[row] * 1500, row | {"images": ["a.png"]})
    assert story(load(row, row | {"system": "s"}).training[1])[0] == "s:s"


def test_metadata_matters_where_it_alone_tells_the_prompts_apart(load):
    rows = [{"instruction": "Write", "title": title, "output": title * 2} for title in "ab"]
    with pytest.raises(ValueError, match="context=title"):
        load(*rows)
    assert "Not used: `title`" in load(rows[0], rows[1] | {"instruction": "Sing"}).notes[0]


def test_calls_as_the_answer_are_calls_and_what_a_chat_spells_out_is_not_added_again(load):
    tools, call = [{"name": "f", "description": "d"}], {"name": "f", "arguments": {"x": 1}}
    (xlam,) = load({"query": "q", "answers": json.dumps([call]), "tools": json.dumps(tools)}).training
    assert xlam.tools and [made["function"] for made in xlam.messages[1]["tool_calls"]] == [call]
    result = say("tool", "<tool_response>\nr\n</tool_response>")
    (hermes,) = load({"messages": [say("system", json.dumps(tools)), Q, A, result], "tools": tools}).training
    assert hermes.tools is None and story(hermes)[-1] == "t:r"


def test_roles_are_given_by_name(load):
    row = {"Src": "q", "a": "c", "b": "d", "completion": "x", "dst": "a", "ok": "yes"}
    given = "prompt=src, completion=DST,context=a,context=b,label=ok,ignore=completion"
    good, bad = load(row, row | {"ok": 0}, columns=given).training
    assert (story(good), bad.answers) == (["u:q\n\nc\n\nd", "A:a"], [])
    assert story(load({"messages": [Q], "gold": "a"}, columns="completion=gold").training[0]) == [
        "u:q",
        "A:a",
    ]
    for wrong, complaint in (
        ("promt=src", "not ROLE=NAME"),
        ("prompt=z", "no column `z`"),
        ("text=a,system=b", "no meaning"),
    ):
        with pytest.raises(ValueError, match=complaint):
            load(row, columns=wrong)


def test_tool_calls_are_read_in_every_usual_form(load):
    function = {"name": "f", "arguments": {"x": 1}}
    tools = [{"name": "f", "parameters": {"properties": {"x": {"type": "integer"}, "y": None}}}]
    calls = [
        say("assistant", None, tool_calls=[{"function": function | {"arguments": '{"x": 1}'}}]),
        say("assistant", None, tool_calls=[function | {"arguments": {"x": 1, "y": None}}]),
        say("assistant", "", function_call=function),
        {"from": "function_call", "value": json.dumps(function)},
    ]
    rows = [{"messages": [Q, call, say("function", {"y": 2}), A], "functions": tools} for call in calls]
    for record in load(*rows).training:
        (call,), result = record.messages[1]["tool_calls"], record.messages[2]
        assert story(record) == ["u:q", "A:", 't:{"y": 2}', "A:a"] and call["function"] == function
        assert (result["tool_call_id"], result["name"]) == (call["id"], "f")
        assert record.tools[0]["function"]["parameters"]["properties"].keys() == {"x"}


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (say("user", [{"type": "image_url", "image_url": {"url": "a.png"}}]), "not text.*image_url"),
        (say("user", "q", images=["a.png"]), "`images`"),
        (A | {"weight": 0.5}, "`weight` of message 1 must be true or false"),
        ({"from": "function_call", "value": "f(1)"}, "tool call that is not a JSON object"),
    ],
)
def test_a_message_that_cannot_be_trained_as_meant_is_refused(load, message, complaint):
    with pytest.raises(ValueError, match=f"line 1: .*{complaint}"):
        load({"messages": [message, A]})


def test_squads_own_files_give_a_row_for_each_question(tmp_path):
    answers = [[{"text": "a", "answer_start": 0}], []]
    questions = [{"id": "1", "question": "q", "answers": each, "is_impossible": not each} for each in answers]
    articles = [{"title": "T", "paragraphs": [{"context": c, "qas": questions} for c in "cd"]}]
    (path := tmp_path / "train.json").write_text(json.dumps({"version": "v2.0", "data": articles}))
    expected = [[f"u:q\n\n{context}", answer] for context in "cd" for answer in ("A:a", "a:")]
    assert list(map(story, data.load(str(path)).training)) == expected
    assert len(data.load(str(path), max_examples=3).training) == 3


def test_ultrafeedbacks_scored_answers_get_advice_that_works(load):
    rated = [{"response": "a", "overall_score": 8}, {"response": "b", "overall_score": 2}]
    with pytest.raises(ValueError, match="only its prompt, the best as `chosen` and a `rejected` one"):
        load({"source": "s", "instruction": "q", "models": ["x", "y"], "completions": rated})
    assert story(load({"instruction": "q", "chosen": "a", "rejected": "b"}).training[0]) == ["u:q", "A:a"]


def test_anthropics_tool_parts_read_as_openais_calls(load):
    schema, call = {"type": "object"}, {"name": "f", "arguments": {"x": 1}}
    use = {"type": "tool_use", "id": "t", "name": "f", "input": {"x": 1}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": "r"}]}
    for more, turns in ([], []), ([{"type": "text", "text": "q"}], [Q]):
        theirs = [A | {"content": [{"type": "text", "text": "a"}, use]}, Q | {"content": [result, *more]}]
        calling = A | {"tool_calls": [{"id": "t", "function": call}]}
        usual = [calling, {"role": "tool", "tool_call_id": "t", "content": "r"}, *turns]
        found = load({"messages": [Q, *theirs, A], "tools": [{"name": "f", "input_schema": schema}]})
        assert found == load({"messages": [Q, *usual, A], "tools": [{"name": "f", "parameters": schema}]})


def test_xtuners_turns_may_have_a_system_message(load):
    turns = [{"system": "s", "input": "q", "output": "a"}, {"system": "", "input": "r", "output": "b"}]
    assert story(load({"conversation": turns}).training[0]) == ["s:s", "u:q", "A:a", "u:r", "A:b"]


def test_preferences_with_no_prompt_get_advice_that_works(load):
    row = {"chosen": "The sky is blue.", "rejected": "The sky is green."}
    with pytest.raises(ValueError, match="no row has a prompt") as refusal:
        load(row)
    columns = str(refusal.value).rpartition("--columns ")[2].rstrip(".")
    assert load(row, columns=columns).training[0].text == row["chosen"]
    assert story(load(row | {"prompt": "q"}).training[0]) == ["u:q", "A:The sky is blue."]
