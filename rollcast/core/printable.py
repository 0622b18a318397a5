"""Users' text for a terminal or a table."""


def printable(text: object) -> str:
    """With each control character spelled out, so that nothing obeys it."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))
