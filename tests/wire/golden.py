"""The stored captures of each protocol version, and how they are compared with the code's.

A capture is a label and a value. Only values are on the wire, so a label may change, as it does in a rename.
"""

from collections import Counter
from pathlib import Path

from ringlet._network.transport.node_info import PROTOCOL_VERSION
from tests.wire import connections, frames, messages

PARTS = {"connections": connections, "frames": frames, "messages": messages}
FOLDER = Path(__file__).parent / "captures" / f"v{PROTOCOL_VERSION}"
ADVICE = f"""\
What is on the wire differs from protocol version {PROTOCOL_VERSION}, so machines that run different releases
would misread each other. Do one of these:
- If the change was not meant, undo it.
- Otherwise raise PROTOCOL_VERSION in _network/transport/node_info.py, and OLDEST_VERSION too unless the old
  format is still spoken. Raise RELEASE in _version.py, and give it a heading in CHANGELOG.md.
  Then run `python -m tests.wire`, and describe the change in docs/internals/wire.md.
- If no release speaks version {PROTOCOL_VERSION} yet, run `python -m tests.wire --unreleased`.
- If the item never leaves the process, add its module to NOT_SENT in tests/wire/messages.py.
Pairing is apart from all this: it must keep working with every release, so undo any change to it."""


def captured(part):
    pairs = list(PARTS[part].capture())
    repeated = [label for label, count in Counter(label for label, _ in pairs).items() if count > 1]
    assert not repeated, f"several captures have the label {repeated[0]}: rename one"
    return dict(pairs)


def stored(part):
    path = FOLDER / f"{part}.txt"
    return dict(line.split(" = ", 1) for line in path.read_text().splitlines()) if path.exists() else {}


def store(part, captures):
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{part}.txt").write_text("".join(f"{label} = {value}\n" for label, value in captures.items()))


def differences(old, new):
    """One line for each value that has changed, come or gone."""
    both = [label for label in old if label in new]
    lines = [
        f"changed: {label} from {old[label]} to {new[label]}" for label in both if old[label] != new[label]
    ]
    for word, here, there in (("gone", old, new), ("new", new, old)):
        relabelled = Counter(value for label, value in there.items() if label not in here)
        for label, value in here.items():
            if label not in there:
                relabelled[value] -= 1
                if relabelled[value] < 0:
                    lines.append(f"{word}: {label} = {value}")
    return lines
