"""Named files in a folder or under `s3://`. Nothing is ever made public."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol
from uuid import uuid4

from babylon_rl.errors import SettingsError, StoreError
from babylon_rl.settings.deploy import StorageSettings
from babylon_rl.store import bucket

_PART = re.compile(r"\w[\w.:+=-]{0,199}", re.ASCII)


class Blobs(Protocol):
    """Storage for files by name. A name may have slashes in it, as a path does."""

    def put(self, name: str, source: Path) -> None:
        """Store a copy of a file, replacing any of that name."""

    def get(self, name: str, target: Path) -> None:
        """Copy a stored file to `target`."""

    def names(self, folder: str) -> list[str]:
        """Return the full name of every file below a folder, in order."""

    def delete(self, name: str) -> None:
        """Delete a stored file, if it is there."""


class BlobSettings(Protocol):
    """The settings that say where blob storage is. `Settings` has these, among others."""

    @property
    def home(self) -> Path: ...
    @property
    def storage(self) -> StorageSettings: ...


def open_blobs(settings: BlobSettings) -> Blobs:
    """Return the storage that `storage.url` names, or else a folder in the home."""
    url = settings.storage.url
    return (
        BucketBlobs(url)
        if url and bucket.is_url(url)
        else FolderBlobs(Path(url or settings.home / "storage"))
    )


def checked(name: str) -> str:
    """Return a name, or raise if it could lead out of the storage's folder or prefix."""
    if not all(map(_PART.fullmatch, name.split("/"))):
        raise SettingsError(f"{name!r} cannot name anything in storage. Check its spelling.")
    return name


class FolderBlobs:
    """Keeps files in a local folder that only its owner can read."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def put(self, name: str, source: Path) -> None:
        target = self.root / checked(name)
        with self._explained():
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            target.parent.mkdir(parents=True, exist_ok=True)
            (scratch := target.with_name(f"{uuid4().hex}.partial")).touch(mode=0o600)
            shutil.copyfile(source, scratch)
            scratch.replace(target)

    def get(self, name: str, target: Path) -> None:
        with self._explained():
            shutil.copyfile(self.root / checked(name), target)

    def names(self, folder: str) -> list[str]:
        found = (self.root / checked(folder)).rglob("[!.]*")
        return sorted(one.relative_to(self.root).as_posix() for one in found if one.is_file())

    def delete(self, name: str) -> None:
        with self._explained():
            (self.root / checked(name)).unlink(missing_ok=True)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"Cannot use {error.filename or self.root}: {error.strerror}. "
                "Check storage.url, and the disk's space and rights."
            ) from error


class BucketBlobs:
    """Keeps files under an `s3://` prefix."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.bucket, _, prefix = self.url.removeprefix("s3://").partition("/")
        self.prefix = f"{prefix}/" if prefix else ""

    def put(self, name: str, source: Path) -> None:
        with bucket.client_for(self.url) as client:
            client.upload_file(os.fspath(source), self.bucket, self.prefix + checked(name))

    def get(self, name: str, target: Path) -> None:
        with bucket.client_for(self.url) as client:
            client.download_file(self.bucket, self.prefix + checked(name), os.fspath(target))

    def names(self, folder: str) -> list[str]:
        found = bucket.list_objects(f"{self.url}/{checked(folder)}/")
        return sorted(url.removeprefix(f"{self.url}/") for url, _, _ in found)

    def delete(self, name: str) -> None:
        with bucket.client_for(self.url) as client:
            client.delete_object(Bucket=self.bucket, Key=self.prefix + checked(name))
