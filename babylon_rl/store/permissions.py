"""Who may read the home's files. Whatever holds prompts is private, and adapters are not."""

import stat
from contextlib import suppress
from pathlib import Path

_FOLDERS_WITH_PROMPTS = ("checkpoints", "reports")


def keep_home_private(home: Path, *, has_sqlite: bool) -> None:
    """Create the store's file and the folders that hold prompts, for their owner alone.

    SQLite gives its journal the permissions of the database, so that is private too.
    """
    with suppress(OSError):  # It is there already, or whoever writes to it will say what is wrong.
        if has_sqlite:
            (home / "store.db").touch(mode=0o600, exist_ok=False)
    for name in _FOLDERS_WITH_PROMPTS:
        with suppress(OSError):
            (home / name).mkdir(mode=0o700)
    for path in (*home.glob("store.db*"), *map(home.joinpath, _FOLDERS_WITH_PROMPTS)):
        _close_to_others(path)


def share_adapter(folder: Path) -> None:
    """Let any user read an adapter, since vLLM may run as another. safetensors would forbid it."""
    with suppress(OSError):  # Only its owner can, and has.
        for path in (folder.parent, folder, *folder.iterdir()):
            readable = 0o755 if path.is_dir() else 0o644
            path.chmod(stat.S_IMODE(path.stat().st_mode) | readable)


def _close_to_others(path: Path) -> None:
    """Make private what everyone can read. What is shared with only a group was meant to be."""
    with suppress(OSError):
        mode = stat.S_IMODE(path.stat().st_mode)
        if mode & stat.S_IROTH:
            path.chmod(mode & stat.S_IRWXU)
