"""Each way of saving the same data gives the same records, and a fault is named by its place."""

import csv
import gzip
import io
import json
import shutil

import pytest

from lab import needs_module
from ringlet._finetune import data
from ringlet._finetune.data import rows as limits

PAIRS = [
    ('Say "hi"; then, stop', "Café — hi!\nBye"),
    ("Agent?", "007"),
    ("Missing?", "NA"),
    ("When?", "2024-01-02"),
]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
CHATS = [[{"role": "user", "content": p}, {"role": "assistant", "content": c}] for p, c in PAIRS]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows=PAIRS, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def load(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return data.load(str(folder / name)).training


FORMS = {
    "pairs.jsonl": lines(ROWS),
    "notepad.jsonl": ("\n" + lines(ROWS) + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.jsonl": lines(ROWS).encode("utf-16"),
    "packed.JSONL.gz": gzip.compress(lines(ROWS).encode()),
    "lines.json": lines(ROWS),
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "chat.jsonl": lines({"messages": chat, "text": "ignored"} for chat in CHATS),
    "parts.jsonl": lines(
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in c]} for c in CHATS
    ),
    "sharegpt.jsonl": lines(
        {"conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": c}]} for p, c in PAIRS
    ),
    "turns.jsonl": lines({"prompt": chat[:1], "completion": chat[1:]} for chat in CHATS),
    "alpaca.json": json.dumps([{"instruction": p, "input": "", "output": c} for p, c in PAIRS]),
    "pairs.csv": table(),
    "excel.csv": ("sep=;\n" + table(delimiter=";")).replace("\n", "\r\n").encode("utf-8-sig"),
    "titled.csv": "My prompts,,\n,,\n"
    + table([(*p, "") for p in PAIRS], ("Prompt ", "COMPLETION", ""))
    + ",,\n",
    "unicode.tsv": table(delimiter="\t").encode("utf-16"),
    "excel.txt": table(delimiter="\t").encode("utf-16"),
    "lines.txt": lines(ROWS),
    "lists.jsonl": lines(CHATS),
    "lists.json": json.dumps(CHATS),
    "pandas.json": json.dumps({name: dict(enumerate(row[name] for row in ROWS)) for name in ROWS[0]}),
    "pandas.csv": table([(chat[:1], chat[1:]) for chat in CHATS]),
    "numpy.csv": table([(7, str(chat).replace("}, {", "}\n {")) for chat in CHATS], ("id", "messages")),
    "chat.csv": table([(7, json.dumps(chat)) for chat in CHATS], ("id", "messages")),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_conversations(tmp_path, name):
    records = load(tmp_path, name, FORMS[name])
    assert [(record.messages, record.answers) for record in records] == [(chat, [1]) for chat in CHATS]


def test_parquet_and_a_data_set_folder(tmp_path, monkeypatch):
    needs_module("datasets")
    import datasets
    import pyarrow.parquet

    (tmp_path / "set").mkdir()
    for split, chats in ("train", CHATS), ("test", CHATS[:1]):
        pyarrow.parquet.write_table(pyarrow.table({"messages": chats}), tmp_path / "set" / f"{split}.parquet")
    shutil.copy(tmp_path / "set/train.parquet", tmp_path / "chats [1].parquet")
    datasets.Dataset.from_dict({"messages": CHATS}).save_to_disk(tmp_path / "saved")
    for source in "set", "set/train.parquet", "chats [1].parquet", "saved":
        assert [record.messages for record in data.load(str(tmp_path / source)).training] == CHATS
    with pytest.raises(ValueError, match=r"broken.parquet: it cannot be read"):
        load(tmp_path, "broken.parquet", "not Parquet")
    with pytest.raises(ValueError, match="there is no such file, and the hub's data set cannot be loaded"):
        data.load("nobody/nothing")
    monkeypatch.setattr(limits, "MAX_ROWS", 3)
    with pytest.raises(ValueError, match="too many rows"):
        data.load(str(tmp_path / "set/train.parquet"))


def test_optional_columns_and_plain_text(tmp_path):
    (record,) = load(tmp_path, "a.csv", "system,instruction,input,output\nBe brief.,Add,1 and 2,3\n")
    assert [message["content"] for message in record.messages] == ["Be brief.", "Add\n\n1 and 2", "3"]
    assert [record.text for record in load(tmp_path, "b.csv", 'text\none, two\n"3\n4"\n')] == [
        "one, two",
        "3\n4",
    ]
    assert load(tmp_path, "c.txt", "\ufeffOne \r\n\r\nTwo\r\n\r\n")[0].text == "One\n\nTwo"


GOOD = lines(ROWS[:2])
FAULTS = [
    ("a.jsonl", GOOD + '\n{"prompt": "a", "completion": "b"\n' + GOOD, "line 4: not valid JSON"),
    ("a.json", json.dumps(ROWS, indent=1).replace('"007"', "007"), "line 6: not valid JSON: .* in line 8"),
    (
        "a.jsonl",
        GOOD + '{"prompt": "a"}',
        "line 3: it has `prompt`, and lacks a value for `completion`",
    ),
    (
        "a.jsonl",
        lines([{"input": "", "output": "b"}, {"instruction": "a", "input": "", "output": "b"}]),
        "line 1: it has `input`, `output`, and lacks a value for `instruction`",
    ),
    ("a.jsonl", GOOD + '{"prompt": "a", "completion": null}', "line 3: .* a value for `completion`"),
    (
        "a.jsonl",
        GOOD + '{"prompt": "\\ud83d", "completion": "b"}',
        "line 3: it has half of a character",
    ),
    ("a.jsonl", GOOD + "[1]", "line 3: expected an object"),
    ("a.jsonl", "[" * 100_000, "line 1: the JSON is nested too deeply"),
    ("a.json", json.dumps([ROWS[0], 5]), "item 2: expected an object"),
    (
        "a.jsonl",
        '{"messages": [{"role": "bot\\u001b", "content": ""}]}',
        r"line 1: message 1 has the role 'bot\\x1b'",
    ),
    ("a.jsonl", '{"q": "a", "a": "b"}', "it has `q`, `a`. Name the columns"),
    ("a.json", json.dumps({"instruction": "a", "instances": ROWS}), "it has `instruction`, `instances`"),
    (
        "a.jsonl",
        lines([{"parent_id": 1, "role": "prompter", "text": "a"}]),
        "Each row seems to be one message",
    ),
    ("a.jsonl", lines([ROWS[0] | {"file_name": "1.png"}]), "it has images, audio or video in `file_name`"),
    ("a.csv", table() + "a,b,c\n", "line 7: it has more cells"),
    ("a.csv", table() + 'a,"b\nc,d\n', "line 7: a quoted cell is not closed"),
    ("a.csv", "prompt,completion,Prompt\na,b,c\n", "two columns are named 'prompt'"),
    ("a.csv", "a,b\n", "no header names the columns"),
    ("a.csv", table().encode("cp1252"), "line 2: it is not text in UTF-8"),
    ("a.csv", "prompt,completion\n", "it has no examples"),
    ("a.txt", b"\x7fELF\x01\x01\x01\0", "it is not text"),
    ("a.xlsx", b"PK", "Save a spreadsheet as CSV"),
    ("a.dat", GOOD, "its name must end in"),
]


@pytest.mark.parametrize(("name", "content", "complaint"), FAULTS, ids=[fault[2][:30] for fault in FAULTS])
def test_a_fault_is_named(tmp_path, name, content, complaint):
    with pytest.raises(ValueError, match=f"{name}: .*{complaint}"):
        load(tmp_path, name, content)


def test_the_limits_are_kept(tmp_path, monkeypatch):
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(limits.MAX_BYTES + (1 << 20))
    with pytest.raises(ValueError, match="it has 257 MiB, and the limit is 256 MiB"):
        data.load(str(tmp_path / "huge.jsonl"))
    with pytest.raises(ValueError, match="line 1: `text` has more than the limit of 2,000,000 characters"):
        load(tmp_path, "long.jsonl", lines([{"text": "a" * 2_000_001}]))
    monkeypatch.setattr(limits, "MAX_ROWS", 3)
    with pytest.raises(ValueError, match="too many rows"):
        load(tmp_path, "many.jsonl", lines(ROWS))
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="it holds too much text"):
        load(tmp_path, "bomb.txt.gz", gzip.compress(b"a" * 2000))
