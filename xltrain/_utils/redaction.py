"""Finds secrets in text and redacts them, for all that goes into a file, a log or a tracker.

A secret is a URL's password or signature, an authorization header, the value of a variable such as `HF_TOKEN`, or a
value that has been registered because a config took it from the environment or a resolver.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping

MASK = "***"
SECRET_PREFIX = "XLTRAIN_SECRET_"
"""The prefix of the environment variables that hold the secrets of a config's URLs."""

_INTERPOLATION = r"\$\{(?:[^{}]|\$\{[^{}]*\})*\}"
_PATH = rf"""(?:{_INTERPOLATION}|(?!://)[^\s'"?#])*"""
_QUERY = rf"""(?:{_INTERPOLATION}|(?!,\s*\w+://)[^\s'"#])*"""
_URL = re.compile(
    # A config may take all that comes before the path from another key.
    r"(?:://|\})(?:"
    # A password may hold slashes, and is told from a port by that. Over HTTP, a token may stand in for the user.
    rf"""(?<=://)(?:{_INTERPOLATION}|[^\s/:@'"\[$])*:(?!\d+[/?,])(?P<password>(?:(?!://)[^\s'"])+?)@(?![^\s/'",]*@)"""
    rf"""|(?:(?<=http://)|(?<=https://))(?P<token>[^\s/:@'"]+)@"""
    rf")?{_PATH}(?:\?(?P<query>{_QUERY}))?"
)
_PARAMETER = re.compile(rf"(?:(?P<name>[^&=]*?)\\?=)?(?P<value>(?:{_INTERPOLATION}|[^&])+?)(?=&|[.,;:)\]}}]*$)[^&]*")
# This includes a signature's date and scope, which change whenever the link is signed again.
_SECRET_PARAMETER = re.compile(
    r"sig|token|key|secret|pass|pw|auth|cred|hmac|jwt|expir|policy|^x-(amz|goog)-|^s[et]$", re.I
)
_AUTHORIZATION = re.compile(r"\b(Basic|Bearer) (?=[a-z]*[A-Z\d])[\w+/.=-]{12,}")
_SECRET_VARIABLE = re.compile(r"(^|_)(API)?(KEY|SECRET|TOKEN|PASSWORD|PASSWD)(_|$)")
_PATH_END = re.compile(r"""[\s'"=:,;()]""")
# A parameter of this length may be a secret under any name.
_OPAQUE_LENGTH = 12
# Shorter values, such as `train`, also occur in text that has nothing to do with them.
_MIN_SECRET_LENGTH = 6

_registered: dict[str, str] = {}


def redacted(text: str) -> str:
    """`text` without any secret. A registered value stays where it is part of a local path that exists."""
    return without_credentials(_substitute(text, _registered, keep_in_paths=True))


def without_credentials(text: str) -> str:
    """`text` without its URLs' secrets, and without those from the environment that a library may have used."""
    return _AUTHORIZATION.sub(rf"\1 {MASK}", _mask(text, _secrets_in_env()))


def as_folder_name(path: str) -> str:
    """`path` without what is certainly one of the config's secrets. Other variables may be meant to name a folder."""
    return _mask(path, _registered.keys() & _secrets_in_env())


def as_interpolations(text: str) -> str:
    """`text` with each registered value replaced by the `${...}` that it came from."""
    return _substitute(text, _registered)


def register_secrets(replacements: Mapping[str, str]) -> None:
    """From now on, `redacted` replaces each of these values by the text that it maps to."""
    _registered.update({value: shown for value, shown in replacements.items() if _may_be_secret(value)})


def registered_secrets() -> dict[str, str]:
    """What has been registered, for `register_secrets` in another process."""
    return dict(_registered)


@contextlib.contextmanager
def holding_secrets() -> Iterator[None]:
    """Wrap one command. Its secrets are forgotten when it ends, so that the next command cannot use them."""
    before = set(os.environ)
    try:
        yield
    finally:
        _registered.clear()
        for name in set(os.environ) - before:
            if name.startswith(SECRET_PREFIX):
                del os.environ[name]


def replace_url_secrets(text: str, replace: Callable[[str, str], str]) -> str:
    """`text` with `replace(secret, identity)` for each secret in its URLs. An interpolation is not a secret.

    The identity distinguishes the secret from those of other URLs, and stays the same when a link is signed again.
    """

    def replace_in(url: re.Match[str]) -> str:
        spans = list(_secret_spans(url))
        public = _replace_spans(url, spans, lambda secret, name: "" if name else secret)
        public = public.replace("\\", "").rstrip(".,;:)]}")
        return _replace_spans(url, spans, lambda secret, name: replace(secret, f"{public} {name or secret}"))

    if "://" not in text and "${" not in text:
        return text
    return _URL.sub(replace_in, text)


def _secret_spans(url: re.Match[str]) -> Iterator[tuple[int, int, str | None]]:
    """Each secret's start, end and name. One that is suspected only for its length has no name."""
    for name in ("password", "token"):
        if url[name] and "${" not in url[name]:
            yield *url.span(name), name
    if not url["query"]:
        return
    is_link = url.string.endswith(("http", "https"), 0, url.start())
    for each in _PARAMETER.finditer(url.string, *url.span("query")):
        # In other protocols a ? may be a wildcard.
        if "${" in each["value"] or not (each["name"] or (is_link and not each[0].endswith("="))):
            continue
        if _SECRET_PARAMETER.search(each["name"] or ""):
            yield *each.span("value"), each["name"]
        elif len(each["value"]) >= _OPAQUE_LENGTH:
            yield *each.span("value"), None


def _replace_spans(
    url: re.Match[str], spans: list[tuple[int, int, str | None]], by: Callable[[str, str | None], str]
) -> str:
    parts, at = [], url.start()
    for start, end, name in spans:
        parts += [url.string[at:start], by(url.string[start:end], name)]
        at = end
    return "".join([*parts, url.string[at : url.end()]])


def _may_be_secret(value: str) -> bool:
    """Short words, small numbers and local paths do not count, as messages would be useless without them."""
    is_number = len(value) < _OPAQUE_LENGTH and re.fullmatch(r"[-+\d._e]+", value)
    return len(value.strip()) >= _MIN_SECRET_LENGTH and not is_number and not os.path.exists(value)


def _secrets_in_env() -> list[str]:
    """The values of environment variables with names such as `HF_TOKEN`."""
    named = (os.environ[name] for name in os.environ if _SECRET_VARIABLE.search(name))
    return list(filter(_may_be_secret, named))


def _mask(text: str, values: Iterable[str]) -> str:
    return replace_url_secrets(_substitute(text, dict.fromkeys(values, MASK)), lambda secret, identity: MASK)


def _substitute(text: str, replacements: Mapping[str, str], keep_in_paths: bool = False) -> str:
    shown = {form: each for value, each in replacements.items() for form in _encodings(value) if form in text}
    if not shown:
        return text
    # An interpolation stays whole, so that text can be redacted twice.
    pattern = "|".join([*map(re.escape, sorted(shown, key=len, reverse=True)), r"\$\{oc\.env:\w+\}"])
    return re.sub(
        pattern,
        lambda match: match[0] if keep_in_paths and _is_in_local_path(match) else shown.get(match[0], match[0]),
        text,
    )


def _encodings(value: str) -> set[str]:
    """The forms in which libraries quote a value in their messages."""
    value = value.strip()
    for_urls = {urllib.parse.quote(value, safe) for safe in ("", "/")} | {urllib.parse.unquote(value)}
    return {value, urllib.parse.quote_plus(value), repr(value)[1:-1], json.dumps(value)[1:-1], *for_urls}


def _is_in_local_path(match: re.Match[str]) -> bool:
    """Whether the match is in the name of an existing file or folder, as a user's or an experiment's name may be."""
    before = _PATH_END.split(match.string[: match.start()])[-1]
    after = _PATH_END.split(match.string[match.end() :], maxsplit=1)[0].partition("/")[0]
    return os.path.exists(before + match[0] + after.rstrip("."))
