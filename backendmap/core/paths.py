"""Users' paths: those on the local file system, and URLs that fsspec opens."""

from __future__ import annotations

import os
import posixpath
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath
from stat import S_IFDIR, S_IFREG
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_URL = re.compile(r"([a-z][a-z0-9+_-]*)://(.*)", re.IGNORECASE | re.DOTALL)
# What pathlib makes of a URL.
_COLLAPSED_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|oss|hdfs|hf|https?|s?ftp|memory):/")
# A password, which may have slashes in it, or a query, where a signature would be.
_CREDENTIALS = re.compile(r":/+[^/:@\[]*:(?!\d+/)[^@]*@|\?[^/]*=")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs"}
_S3 = ("s3", "s3a")
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "created")
_RETRY_PAUSES = (0.05, 0.2, 0.8)
_RETRY_SECONDS = 30


def expand_home(value: str | os.PathLike[str]) -> Path:
    """Return a path with its leading ``~`` or ``~user`` replaced by that home folder."""
    try:
        return Path(value).expanduser()
    except RuntimeError:
        first = Path(value).parts[0]
        raise FileNotFoundError(
            f"{value} starts with {first}, and no such user has a home folder here. Give the full "
            f"path, or write ./{first} for a folder of that name."
        ) from None


def _refuse_credentials(text: str) -> None:
    """Raise if a URL may hold a secret, which our messages and a driver's would show."""
    if ("://" in text or _COLLAPSED_URL.match(text)) and _CREDENTIALS.search(text):
        raise ValueError(
            "The URL has a password or a query, which would end up in logs. Give credentials in "
            "the driver's variables, such as AWS_SECRET_ACCESS_KEY, or in fsspec's configuration."
        )


def as_path(value: object) -> Path:
    """Return a user's path as an absolute ``Path``. Raise for a URL or another type."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise TypeError(f"Expected the path of a folder, found {value!r:.60}.")
    _refuse_credentials(os.fspath(value))
    if "://" in os.fspath(value):
        raise ValueError(f"{value} is a URL. Give a path on a local or mounted file system.")
    if _COLLAPSED_URL.match(os.fspath(value)):
        raise ValueError(
            f"{value} is a URL that has lost a slash, as it does in a pathlib.Path. Pass it as a "
            "string, with both."
        )
    return expand_home(value).absolute()


def as_path_or_url(value: object) -> AnyPath:
    """Return a user's URL as a ``RemotePath``, and any other path as ``as_path`` does."""
    if isinstance(value, RemotePath):
        return value
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "://" not in text:
        return as_path(value)
    _refuse_credentials(text)
    match = _URL.fullmatch(text.strip())
    if match is None or "::" in re.sub(r"\[.*?\]", "", text) or not match[2].strip("/"):
        raise ValueError(
            f"Expected one URL such as s3://bucket/folder, found {text!r:.200}. fsspec's chains "
            "of URLs are not taken, because their caches would hide a newer save."
        )
    protocol, rest = match[1].lower(), match[2].rstrip("/")
    if protocol in ("file", "local"):
        return as_path(rest)
    # A store takes run//step-1 for another folder than run/step-1.
    host, _, folder = rest.partition("/")
    return RemotePath(protocol, host + posixpath.normpath(f"/{folder.lstrip('/')}").rstrip("/"))


@cache
def _open_file_system(protocol: str, host: str, settings: str, pid: int) -> Any:
    """Return a driver for one process, since fsspec's event loop does not survive a fork."""
    import fsspec

    file_system, _ = fsspec.core.url_to_fs(f"{protocol}://{host}", skip_instance_cache=True)
    # Other processes write there too.
    file_system.dircache.use_listings_cache = False
    if protocol in _S3:
        # botocore retries. With s3fs's two loops around it, a frozen server takes half an hour.
        file_system.retries = 1
    return file_system


def _import_driver(protocol: str) -> None:
    import fsspec

    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise ValueError(
            f"fsspec has no driver for {protocol}://. Check the URL, or install a package that "
            "provides one."
        ) from None
    except ImportError as error:
        cure = f"Run `pip install {_PACKAGES[protocol]}`" if protocol in _PACKAGES else error
        raise ImportError(
            f"fsspec's driver for {protocol}:// does not import ({error.__cause__}). {cure}."
        ) from error


def error_code(error: BaseException | None) -> str:
    """Return the code with which an S3 server has refused a request, if it caused this error."""
    while error is not None:
        if isinstance(response := getattr(error, "response", None), dict):
            return str(response.get("Error", {}).get("Code"))
        error = error.__cause__
    return ""


class RemoteStatus(NamedTuple):
    """The fields of ``os.stat_result`` that a store has. ``version`` changes with the contents."""

    st_mode: int
    st_size: int
    st_mtime: float
    version: str

    @classmethod
    def from_info(cls, info: dict[str, Any]) -> RemoteStatus:
        when = next((info[key] for key in _TIME_KEYS if info.get(key)), 0)
        when = when.timestamp() if isinstance(when, datetime) else when
        size = info.get("size") or 0
        return cls(
            S_IFDIR if info["type"] == "directory" else S_IFREG,
            size,
            when if isinstance(when, int | float) else 0,
            info.get("ETag") or info.get("etag") or f"{size} {when}",
        )


@dataclass(frozen=True, order=True)
class RemotePath:
    """A URL, with the methods of ``Path`` that checkpoints need. Each asks the store anew.

    Unlike fsspec's ``isfile`` and so ``UPath``, it does not take a refusal for a missing file.
    """

    protocol: str
    address: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> RemotePath:
        return replace(self, address=f"{self.address}/{name}")

    @property
    def url(self) -> str:
        return f"{self.protocol}://{self.address}"

    @property
    def name(self) -> str:
        return self.address.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> RemotePath:
        return replace(self, address=self.address.rpartition("/")[0] or self.address)

    @property
    def is_s3(self) -> bool:
        return self.protocol in _S3

    @property
    def fs(self) -> Any:
        """The driver, as fsspec's configuration and the environment now set it up."""
        import fsspec

        variables = [item for item in os.environ.items() if item[0].startswith("AWS_")]
        settings = repr((fsspec.config.conf, sorted(variables)))
        host = "" if self.is_s3 else self.address.partition("/")[0]
        return _open_file_system(self.protocol, host, settings, os.getpid())

    @contextmanager
    def request(self, action: str) -> Iterator[Any]:
        """Yield the driver. Whatever it raises becomes an ``OSError`` that names this URL."""
        _import_driver(self.protocol)
        try:
            yield self.fs
        except MemoryError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error!s:.300}".rstrip(".: ")
            cls, cure = OSError, "Check the store's address, and that it is up."
            if error_code(error) == "NoSuchBucket":
                cls, cure = FileNotFoundError, "Check the bucket's name, or create it."
            elif error_code(error) == "NoSuchUpload":
                cure = "Another process may have saved to this folder meanwhile. Save again."
            elif isinstance(error, FileNotFoundError):
                cls, cure = FileNotFoundError, "Check the URL."
            elif isinstance(error, PermissionError) or "Credential" in type(error).__name__:
                cls, cure = PermissionError, "Check the credentials, and what they may do."
            raise cls(f"Cannot {action} {self} ({cause}). {cure}") from error

    def stat(self) -> RemoteStatus:
        with self.request("look at") as fs:
            return RemoteStatus.from_info(fs.info(self.url))

    def _mode(self) -> int | None:
        with _unless_missing():
            return self.stat().st_mode
        return None

    def exists(self) -> bool:
        return self._mode() is not None

    def is_file(self) -> bool:
        return self._mode() == S_IFREG

    def is_dir(self) -> bool:
        return self._mode() == S_IFDIR

    def is_symlink(self) -> bool:
        return False

    def scan(self) -> dict[str, RemoteStatus]:
        """Return what is in a folder, by name. One that does not exist is empty."""
        with _unless_missing(), self.request("list") as fs:
            listed = {info["name"].rstrip("/"): info for info in fs.ls(self.url, detail=True)}
            # A file lists itself, and so does a folder that a store's console has made.
            return {
                name.rpartition("/")[2]: RemoteStatus.from_info(info)
                for name, info in listed.items()
                if not self.url.endswith(f"/{name.lstrip('/')}")
            }
        return {}

    def iterdir(self) -> Iterator[RemotePath]:
        return (self / name for name in self.scan())

    def glob(self, pattern: str) -> Iterator[RemotePath]:
        return (path for path in self.iterdir() if fnmatchcase(path.name, pattern))

    def read_bytes(self, limit: int | None = None) -> bytes:
        """Return a file, or its first ``limit`` bytes, from one request and so of one version."""
        if limit is None and not self.stat().st_size:  # S3 has no range of an empty file.
            return b""
        return self.retry_read(lambda fs: fs.cat_file(self.url, start=0, end=limit))

    def retry_read(self, read: Callable[[Any], T]) -> T:
        """Call ``read`` with the driver, and again if the connection drops during the answer."""
        deadline = time.monotonic() + _RETRY_SECONDS
        with self.request("read") as fs:
            for pause in _RETRY_PAUSES:
                try:
                    return read(fs)
                except Exception as error:
                    is_refusal = isinstance(error, FileNotFoundError | PermissionError)
                    if is_refusal or error_code(error) or time.monotonic() > deadline:
                        raise
                time.sleep(pause)
            return read(fs)

    def unlink(self, missing_ok: bool = True) -> None:
        """Delete a file. A store does not say whether it was there."""
        with _unless_missing(), self.request("delete") as fs:
            fs.rm_file(self.url)


@contextmanager
def _unless_missing() -> Iterator[None]:
    """Suppress the error for a missing file, but not that for a missing bucket."""
    try:
        yield
    except FileNotFoundError as error:
        if error_code(error) == "NoSuchBucket":
            raise


AnyPath = Path | RemotePath
