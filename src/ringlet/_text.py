"""Text from peers and users, made safe to show."""


def printable(text: str, limit: int = 200) -> str:
    """Return `text` cut to `limit` characters, with control characters spelled out as escapes."""
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
