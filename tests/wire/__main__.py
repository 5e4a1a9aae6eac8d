"""Records the present protocol version's captures, and the table of messages in docs/internals/wire.md."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from lab import isolate

HEADING = "| Message | Tag |"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.wire", description=__doc__)
    parser.add_argument("--unreleased", action="store_true", help="change a version that no release speaks")
    unreleased = parser.parse_args().unreleased
    isolate()  # Before any import starts a thread. Where it fails, the captures still keep to loopback.
    from tests.wire import golden, messages

    with tempfile.TemporaryDirectory() as home:
        for name in [name for name in os.environ if name.startswith("RINGLET_")]:
            del os.environ[name]
        os.environ["RINGLET_HOME"] = home
        captures = {part: golden.captured(part) for part in golden.PARTS}
    changes = [
        line
        for part, new in captures.items()
        if (old := golden.stored(part))
        for line in golden.differences(old, new)
    ]
    print("\n".join(changes) or "No stored capture has changed.")
    if changes and not unreleased:
        sys.exit(golden.ADVICE)
    for part, new in captures.items():
        golden.store(part, new)
    page = Path(__file__).parents[2] / "docs" / "internals" / "wire.md"
    page.write_text(page.read_text().partition(HEADING)[0] + "\n".join(messages.reference()) + "\n")


main()
