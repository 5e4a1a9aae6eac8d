"""The fenced code blocks of the README and docs/."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


class Block(NamedTuple):
    page: str
    line: int
    kind: str  # What follows the opening fence, such as "python fragment".
    code: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def source(self):
        """With the page's own line numbers."""
        return "\n" * self.line + self.code


def blocks(*kinds):
    found = []
    for page in PAGES:
        text = page.read_text()
        for fence in re.finditer(r"^ *```(.*?)\n(.*?)^ *```$", text, re.MULTILINE | re.DOTALL):
            line = text.count("\n", 0, fence.start()) + 1
            found.append(Block(str(page.relative_to(ROOT)), line, fence[1], textwrap.dedent(fence[2])))
    return [block for block in found if not kinds or block.kind in kinds]


def block_with(page, text):
    (block,) = (block for block in blocks("python") if block.page == page and text in block.code)
    return block
