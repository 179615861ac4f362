"""Text that can be printed and written, whatever it was made from."""

import re

# All control characters but tabs and line ends. A terminal would obey them.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def encodable(text: str) -> str:
    """With escapes for what UTF-8 cannot encode, such as a file's name in another encoding."""
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """With escapes for control characters too, in the form that JSON reads back."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", encodable(text))
