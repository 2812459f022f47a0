"""Folders in blob storage that are whole or absent: a manifest of SHA-256 sums is written last."""

import errno
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from babylon_rl.errors import SettingsError, StoreError
from babylon_rl.store.blobs import Blobs, checked

MANIFEST = "manifest.sha256"
METADATA = "metadata.json"


@dataclass(frozen=True)
class ArtifactStore:
    """Named folders under one prefix of blob storage."""

    blobs: Blobs
    prefix: str

    def upload(self, name: str, folder: Path, metadata: dict[str, Any]) -> None:
        """Store a folder's files and its metadata under a name, in place of any before."""
        with TemporaryDirectory() as scratch:
            (note := Path(scratch, METADATA)).write_text(
                json.dumps(metadata, indent=2, default=str)
            )
            files = {checked(part): path for part, path in _files_in(folder).items()}
            files[METADATA] = note
            (manifest := Path(scratch, MANIFEST)).write_text(_sums(files))
            root = self._root(name)
            # The old manifest stays until the new one replaces it. Whatever fails meanwhile, files
            # that are the same as before still check, and any others are refused.
            for part, path in files.items():
                self.blobs.put(f"{root}/{part}", path)
            self.blobs.put(f"{root}/{MANIFEST}", manifest)
            for stale in set(self.blobs.names(root)) - {f"{root}/{n}" for n in (*files, MANIFEST)}:
                self.blobs.delete(stale)

    def download(self, name: str, target: Path) -> None:
        """Copy a stored folder to a target, which appears once every file has been checked."""
        root = self._root(name)
        stored = self.blobs.names(root)
        if f"{root}/{MANIFEST}" not in stored:
            state = "was not uploaded to its end" if stored else "is not in storage"
            raise StoreError(f"{root} {state}. Upload it, or check the name and storage.url.")
        with appearing(target) as folder:
            self.blobs.get(f"{root}/{MANIFEST}", folder / MANIFEST)
            for line in (folder / MANIFEST).read_text(errors="replace").splitlines() or [""]:
                digest, _, part = line.partition("  ")
                if intact := f"{root}/{part}" in stored:
                    (path := folder / checked(part)).parent.mkdir(parents=True, exist_ok=True)
                    self.blobs.get(f"{root}/{part}", path)
                if not intact or _digest(path) != digest:
                    raise StoreError(f"{root}/{part} is missing or was altered. Upload it again.")

    def names(self) -> list[str]:
        """Return the names of the folders that are whole."""
        paths = (name.split("/") for name in self.blobs.names(self.prefix))
        return [parts[1] for parts in paths if parts[2:] == [MANIFEST]]

    def holds(self, name: str) -> bool:
        """Tell whether a whole folder is stored under a name."""
        return f"{self._root(name)}/{MANIFEST}" in self.blobs.names(self._root(name))

    def metadata(self, name: str) -> dict[str, Any]:
        """Return the metadata that a folder was stored with."""
        with TemporaryDirectory() as scratch:
            self.blobs.get(f"{self._root(name)}/{METADATA}", path := Path(scratch, METADATA))
            try:
                return dict(json.loads(path.read_bytes()))
            except (ValueError, TypeError) as error:
                raise StoreError(f"{name}'s {METADATA} was altered. Upload it again.") from error

    def delete(self, name: str) -> None:
        """Delete a stored folder, beginning with its manifest."""
        if not (stored := self.blobs.names(root := self._root(name))):
            raise StoreError(f"{root} is not in storage. Check the name and storage.url.")
        for blob in [f"{root}/{MANIFEST}", *stored]:
            self.blobs.delete(blob)

    def delete_unfinished(self) -> None:
        """Delete the files of every folder whose upload never came to its manifest."""
        whole = set(self.names())
        for blob in self.blobs.names(self.prefix):
            if blob.split("/")[1] not in whole:
                self.blobs.delete(blob)

    def _root(self, name: str) -> str:
        return f"{self.prefix}/{checked(name.replace('/', ' '))}"


def write_manifest(folder: Path) -> None:
    """Write the sums of a folder's files into it, in the form that `sha256sum -c` reads."""
    (folder / MANIFEST).write_text(_sums(_files_in(folder)))


def check_manifest(folder: Path) -> None:
    """Raise unless every file in a folder's manifest is there, and is as it was."""
    for line in (folder / MANIFEST).read_text(errors="replace").splitlines() or [""]:
        digest, _, part = line.partition("  ")
        if not (folder / part).is_file() or _digest(folder / part) != digest:
            raise StoreError(f"{folder / part} is missing or was altered. Use another copy.")


@contextmanager
def appearing(target: Path) -> Iterator[Path]:
    """Yield a folder to fill, which becomes the target if the block ends without an error."""
    try:
        if target.exists() and any(target.iterdir()):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
            (folder := Path(scratch, "download")).mkdir()
            yield folder
            folder.rename(target)
    except OSError as error:
        raise SettingsError(
            f"Cannot write {target}: {error.strerror or error}. Choose a new or empty folder."
        ) from error


def _files_in(folder: Path) -> dict[str, Path]:
    found = (path for path in folder.rglob("[!.]*") if path.is_file() and path != folder / MANIFEST)
    return {path.relative_to(folder).as_posix(): path for path in found}


def _sums(files: dict[str, Path]) -> str:
    return "".join(f"{_digest(path)}  {part}\n" for part, path in sorted(files.items()))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
