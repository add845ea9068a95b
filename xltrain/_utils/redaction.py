"""Finds secrets in text: the passwords and signatures of URLs, and values that a config took from the environment."""

from __future__ import annotations

import json
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping

MASK = "***"

_CALL = r"\$\{(?:[^{}]|\$\{[^{}]*\})*\}"
_PATH = rf"""(?:{_CALL}|(?!://)[^\s'"?#])*"""
_QUERY = rf"""(?:{_CALL}|(?!,\s*\w+://)[^\s'"#])*"""
_URL = re.compile(
    # A config may take all that comes before the path from another key.
    r"(?:://|\})(?:"
    # A password may hold slashes, and is told from a port by that. Over HTTP, a token may stand in for the user.
    rf"""(?<=://)(?:{_CALL}|[^\s/:@'"\[$])*:(?!\d+[/?,])(?P<password>(?:(?!://)[^\s'"])+?)@(?![^\s/'",]*@)"""
    rf"""|(?:(?<=http://)|(?<=https://))(?P<token>[^\s/:@'"]+)@"""
    rf")?{_PATH}(?:\?(?P<query>{_QUERY}))?"
)
_PARAMETER = re.compile(rf"(?:(?P<name>[^&=]*?)\\?=)?(?P<value>(?:{_CALL}|[^&])+?)(?=&|[.,;:)\]}}]*$)[^&]*")
# With a signature go its date and scope, which change whenever the link is signed again.
_SIGNING = re.compile(r"sig|token|key|secret|pass|pw|auth|cred|hmac|jwt|expir|policy|^x-(amz|goog)-|^s[et]$", re.I)
_HEADER = re.compile(r"\b(Basic|Bearer) (?=[a-z]*[A-Z\d])[\w+/.=-]{12,}")
_SECRET_VARIABLE = re.compile(r"(^|_)(API)?(KEY|SECRET|TOKEN|PASSWORD|PASSWD)(_|$)")
_PATH_END = re.compile(r"""[\s'"=:,;()]""")
# A parameter of this length may be a secret under any name.
_OPAQUE = 12
# Shorter values, such as `train`, also occur in text that has nothing to do with them.
_SHORTEST = 6

_known: dict[str, str] = {}


def in_urls(text: str, replace: Callable[[str, str], str]) -> str:
    """`text` with `replace(secret, identity)` for each secret in its URLs. An interpolation is not a secret.

    The identity tells the secret from those of other URLs, and stays the same when a link is signed again.
    """

    def changed(url: re.Match[str]) -> str:
        spans = list(_spans(url))
        public = _replaced(url, spans, lambda secret, name: "" if name else secret).replace("\\", "").rstrip(".,;:)]}")
        return _replaced(url, spans, lambda secret, name: replace(secret, f"{public} {name or secret}"))

    if "://" not in text and "${" not in text:
        return text
    return _URL.sub(changed, text)


def _spans(url: re.Match[str]) -> Iterator[tuple[int, int, str | None]]:
    """Each secret's place and name. One that is only suspected, by its length, has no name."""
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
        if _SIGNING.search(each["name"] or ""):
            yield *each.span("value"), each["name"]
        elif len(each["value"]) >= _OPAQUE:
            yield *each.span("value"), None


def _replaced(
    url: re.Match[str], spans: list[tuple[int, int, str | None]], by: Callable[[str, str | None], str]
) -> str:
    parts, at = [], url.start()
    for start, end, name in spans:
        parts += [url.string[at:start], by(url.string[start:end], name)]
        at = end
    return "".join([*parts, url.string[at : url.end()]])


def keep_out(values: Mapping[str, str]) -> None:
    """From now on, `redacted` replaces each of these values by the text that it maps to."""
    _known.update({value: shown for value, shown in values.items() if _may_be_secret(value)})


def known() -> dict[str, str]:
    """What `keep_out` has been given, for another process."""
    return dict(_known)


def forget() -> None:
    _known.clear()


def _may_be_secret(value: str) -> bool:
    """Short words, small numbers and the paths of this machine are what makes a message useful."""
    is_number = len(value) < _OPAQUE and re.fullmatch(r"[-+\d._e]+", value)
    return len(value.strip()) >= _SHORTEST and not is_number and not os.path.exists(value)


def _spellings(value: str) -> set[str]:
    """As libraries quote it in their messages."""
    value = value.strip()
    in_urls = {urllib.parse.quote(value, safe) for safe in ("", "/")} | {urllib.parse.unquote(value)}
    return {value, urllib.parse.quote_plus(value), repr(value)[1:-1], json.dumps(value)[1:-1], *in_urls}


def _is_in_local_path(match: re.Match[str]) -> bool:
    """Whether it is in the name of a file or a folder here, as a user's or an experiment's name is."""
    before = _PATH_END.split(match.string[: match.start()])[-1]
    after = _PATH_END.split(match.string[match.end() :], maxsplit=1)[0].partition("/")[0]
    return os.path.exists(before + match[0] + after.rstrip("."))


def _substituted(text: str, values: Mapping[str, str], but_in_paths: bool = False) -> str:
    shown = {spelling: each for value, each in values.items() for spelling in _spellings(value) if spelling in text}
    if not shown:
        return text
    # An interpolation stays whole, so that text can be redacted twice.
    pattern = "|".join([*map(re.escape, sorted(shown, key=len, reverse=True)), r"\$\{oc\.env:\w+\}"])
    return re.sub(
        pattern,
        lambda match: match[0] if but_in_paths and _is_in_local_path(match) else shown.get(match[0], match[0]),
        text,
    )


def as_interpolations(text: str) -> str:
    """`text` with the values that `keep_out` was given written as the config has them."""
    return _substituted(text, _known)


def _in_variables() -> list[str]:
    """The values of those with names such as `HF_TOKEN`."""
    named = (os.environ[name] for name in os.environ if _SECRET_VARIABLE.search(name))
    return list(filter(_may_be_secret, named))


def _masked(text: str, values: Iterable[str]) -> str:
    return in_urls(_substituted(text, dict.fromkeys(values, MASK)), lambda secret, identity: MASK)


def without_credentials(text: str) -> str:
    """`text` less its URLs' secrets, and those of the environment that a library may have used."""
    return _HEADER.sub(rf"\1 {MASK}", _masked(text, _in_variables()))


def as_folder_name(path: str) -> str:
    """`path` less what is surely one of the config's secrets. A variable that only names a folder must still do so."""
    return _masked(path, _known.keys() & _in_variables())


def redacted(text: str) -> str:
    """`text` as it may go into a file, a log or a tracker."""
    return without_credentials(_substituted(text, _known, but_in_paths=True))
