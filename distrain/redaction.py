"""Tell the credentials in a config from its settings, so that no file or logger gets them."""

import functools
import re
from typing import Any

SECRET = "<secret>"  # what is stored in the place of one

_OWNERS = "api|access|auth|secret|private|account|license|wandb|hf|hub|huggingface|github"
_SECRET_NAME = re.compile(
    r"(^|_)((pass(word|wd|phrase)|secret|credential)s?|authorization|auth"
    rf"|({_OWNERS}|bearer|refresh|session)_?tokens?|({_OWNERS})_?keys?)$|^token$"
)
# A tokenizer's own, whatever they look like.
_VOCABULARY_NAME = re.compile(
    r"(^|_)(pad|padding|bos|eos|unk|unknown|sep|cls|mask|blank|start|end|stop|special|image"
    r"|placeholder|instance|class|pool|pooling)_token$"
)
_OPAQUE = re.compile(r"(?=.*[\d_\-])[\w\-.:=+/~]{8,}")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[a-zA-Z]).*[a-zA-Z\d]{24}[\w\-=]*")
_SECRET_TEXT = re.compile(
    r"://[^/\s:@]*:[^/\s@]+@"  # a password in an address
    r"|[?&](token|access_token|api_key|sig|X-Amz-Signature|X-Goog-Signature)=[^&\s'\"]+"
    r"|\b(hf_|gh[pousr]_|github_pat_\w*|sk-(\w+-)*)[a-zA-Z\d]{20}[\w\-]*"
    r"|\bBearer [\w\-.=+/~]{8,}"
)
_ENTRY = re.compile(r"""([\w\-]+)(?:=|['"][:,] )b?(['"])(.*?)\2""")  # in an object's repr


@functools.lru_cache(1024)
def is_secret_name(name: Any) -> bool:
    """Whether all that lies under this key is secret, as under ``credentials``."""
    return bool(_SECRET_NAME.search(_snake_case(name)))


def is_secret(name: Any, text: str) -> bool:
    """``slack_token`` and ``openai_key`` go by their value, since ``label_key`` is a setting."""
    words = _snake_case(name)
    if words.endswith("_token") and not _VOCABULARY_NAME.search(words) and _OPAQUE.fullmatch(text):
        return True
    if words.endswith("_key") and "/" not in text and _RANDOM.fullmatch(text[:200]):
        return True
    return bool(text) and (is_secret_name(name) or bool(_SECRET_TEXT.search(text)))


def redacted(description: str) -> str:
    """An object's ``repr`` without the secrets in it."""

    def entry(found: re.Match[str]) -> str:
        if not is_secret(found[1], found[3]):
            return found[0]
        return f"{description[found.start() : found.start(3)]}{SECRET}{found[2]}"

    return _SECRET_TEXT.sub(SECRET, _ENTRY.sub(entry, description))


@functools.lru_cache(1024)
def _snake_case(name: Any) -> str:
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])|[\W_]+", "_", str(name)).lower()
