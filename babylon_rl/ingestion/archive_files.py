"""The compact form of an archive's files in storage, and expanding it when it is fetched.

Each JSON Lines file is stored compressed with zstd. `groups.jsonl` would repeat every record, so
an index of the lines of `trajectories.jsonl` that each group holds is stored in its place.
"""

import json
import shutil
from pathlib import Path
from typing import Any, BinaryIO

import zstandard

from babylon_rl.errors import SettingsError
from babylon_rl.store.artifacts import MANIFEST, ArtifactStore

TRAJECTORIES = "trajectories.jsonl"
GROUP_INDEX = "groups.index"
SCORES = "ruler_scores.json"

_SUFFIX = ".zst"
_LEVEL = 9


def open_compressed(path: Path) -> BinaryIO:
    """Open a zstd file for writing, at this path with the compressed suffix added."""
    compressor = zstandard.ZstdCompressor(level=_LEVEL)
    return compressor.stream_writer(path.with_name(path.name + _SUFFIX).open("wb"))


def fetch_archive(storage: ArtifactStore, name: str, folder: Path) -> None:
    """Download an archive, and expand whatever is compressed into files that `ingest` can read."""
    storage.download(name, folder)
    try:
        for compressed in list(folder.rglob(f"*{_SUFFIX}")):
            with (
                zstandard.open(compressed) as source,
                compressed.with_suffix("").open("wb") as file,
            ):
                shutil.copyfileobj(source, file)
            compressed.unlink()
            (folder / MANIFEST).unlink(missing_ok=True)  # It has been checked, and no longer fits.
        for index in list(folder.rglob(GROUP_INDEX)):
            _write_groups(index)
            index.unlink()
    except OSError as error:
        raise SettingsError(
            f"Cannot write {folder}: {error.strerror}. Delete it, and choose a folder with room."
        ) from error


def _write_groups(index: Path) -> None:
    """Write `groups.jsonl`, holding one group in memory at a time."""
    with (
        index.with_name(TRAJECTORIES).open("rb") as records,
        index.with_name("groups.jsonl").open("w") as groups,
    ):
        offsets = [0]
        for line in records:
            offsets.append(offsets[-1] + len(line))
        for group in json.loads(index.read_bytes()):
            members = []
            for number in group.pop("lines"):
                records.seek(offsets[number])
                members.append(_unwrapped(json.loads(records.readline())))
            groups.write(json.dumps(group | {"trajectories": members}) + "\n")


def _unwrapped(record: dict[str, Any]) -> Any:
    """Take a record out of the group of one in which `as_filed` may have put it."""
    return record["trajectories"][0] if record.keys() == {"scenarioId", "trajectories"} else record
