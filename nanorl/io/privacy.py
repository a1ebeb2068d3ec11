"""A copy of the user's rows is no more readable than their source."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from stat import S_IROTH, S_IXOTH


def is_private(path: str) -> bool:
    """Whether other users cannot read all of a file or a folder. What is not on the disk may be private too."""
    real = Path(path).resolve()
    parts = filter(Path.exists, [real, *real.rglob("*"), *real.parents])
    return not real.exists() or not all(part.stat().st_mode & (S_IXOTH if part.is_dir() else S_IROTH) for part in parts)


@contextmanager
def only_for_owner(private: bool = True) -> Iterator[None]:
    """If `private`, other users cannot read the files and folders that the block creates."""
    with ExitStack() as undo:
        if private:
            undo.callback(os.umask, os.umask(0o077))
        yield
