"""Text that can be printed and written, whatever it was made from."""


def printable(text: str) -> str:
    """With escapes for what UTF-8 cannot encode, such as a file's name in another encoding."""
    return text.encode(errors="backslashreplace").decode()
