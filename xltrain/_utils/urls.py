"""Checks the URLs in settings, without using the network. They are saved and logged, so they may hold no secret."""

from __future__ import annotations

import importlib.util
import os
import re

from xltrain._utils.console import nearest
from xltrain._utils.redaction import without_credentials
from xltrain.errors import ConfigError

# A password may hold slashes, so only digits up to a slash are a port. Over HTTP, the user name may be a token.
_CREDENTIALS = re.compile(r":/+[^/]*:(?!\d+/).*@|https?://[^/]*@|://.*\?", re.DOTALL)


def is_url(value: object) -> bool:
    return isinstance(value, str) and re.match(r"[\w+.:-]+://", value) is not None


def protocols(url: str) -> list[str]:
    """The URL's protocol, or several for an fsspec chain such as `simplecache::s3://bucket`."""
    return [part.partition("://")[0] for part in url.split("::") if re.match(r"[\w+.-]+(://|$)", part)]


def refuse_credentials(name: str, text: str) -> None:
    """Refuse the setting `name` if `text` has a URL with credentials. The error does not repeat the URL."""
    if _CREDENTIALS.search(text):
        raise ConfigError(
            f"{name} has a password, a token or a ?query in its URL, which would reach logs and the saved config. "
            "Leave that out, and give credentials where the storage's library looks for them, such as in "
            "AWS_SECRET_ACCESS_KEY or FSSPEC_SFTP_PASSWORD."
        )


def without_secrets(text: str) -> str:
    """A library's message without the credentials in its URLs, or any that the environment holds."""
    text = re.sub(r"://[^\s/]*:\S*@", "://***@", without_credentials(text))
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)


def checked_url(name: str, value: object) -> str:
    """The value of the setting `name` as a URL without a trailing slash. An absolute path becomes a `file://` URL."""
    if isinstance(value, os.PathLike):
        value = os.path.abspath(value)
    if not isinstance(value, str):
        raise ConfigError(f"{name} is a {type(value).__name__}, but it must be a URL. Try {name}=s3://BUCKET/RUN.")
    if value.startswith("/"):
        value = f"file://{value}"
    refuse_credentials(name, value)
    url = value.rstrip("/")
    if not is_url(url) or url != url.strip() or not url.isprintable():
        raise ConfigError(f"{name}={value!r} must be a URL, or an absolute path. Try {name}=s3://BUCKET/RUN.")
    if re.match("file://[^/]", url):
        raise ConfigError(f"{name}={url} must name an absolute path, after three slashes. Try file:///mnt/runs/RUN.")
    for protocol in protocols(url):
        _require_library(f"{name}={url}", protocol)
    return url


def _require_library(setting: str, protocol: str) -> None:
    from fsspec.registry import known_implementations, registry

    if protocol in registry:
        return
    if protocol not in known_implementations:
        match = nearest(protocol.lower(), sorted(known_implementations), 0)
        raise ConfigError(f"{setting} has the protocol {protocol}, which fsspec does not know. Try {match}://.")
    package = re.split("[.:]", known_implementations[protocol]["class"])[0]
    if importlib.util.find_spec(package) is None:
        raise ConfigError(f"{setting} needs the package {package}, which is missing. Run: pip install {package}")
