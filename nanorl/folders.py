"""Writing folders so that a crash leaves nothing half done, damage is found, and the user's own files stay."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from nanorl.files import digest
from nanorl.terminal import show, waiting_for

SUMS = "SHA256SUMS"  # as `sha256sum --check` reads it


def sync(path: Path) -> None:
    """Return once a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksums(paths: Iterable[Path]) -> list[str]:
    """The lines of SUMS for these files."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda path: f"{digest(path)}  {path.name}\n", paths))


def damage(folder: Path, names: list[str]) -> str | None:
    """What is wrong with the first of these files whose bytes are not those that SUMS records."""
    try:
        recorded = (folder / SUMS).read_text(errors="replace")
        changed = [name for name, line in zip(names, checksums(folder / n for n in names)) if line not in recorded]
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    return f"{changed[0]} has changed since it was written" if changed else None


def replace_folder(folder: Path, new: Path) -> None:
    """Sync `new` and rename it to `folder`. What only the old folder has is the user's, and moves over."""
    old = folder.with_name(f".{folder.name}.old")

    def retire(source: Path, heir: Path) -> None:
        if source.exists():
            for name in set(os.listdir(source)) - set(os.listdir(heir)):
                (source / name).rename(heir / name)
            shutil.rmtree(source, ignore_errors=True)

    for path in [*new.iterdir(), new]:
        sync(path)
    if folder.exists():
        retire(old, folder)  # left by a kill
        folder.rename(old)
    new.rename(folder)
    sync(folder.parent)
    retire(old, folder)


@contextmanager
def publish(folder: Path) -> Iterator[Path]:
    """Gives a folder to fill, which then takes the place of `folder`. So `folder` is whole whenever it exists."""
    folder = folder.resolve()  # a link stays a link
    new = folder.with_name(f".{folder.name}.new")
    shutil.rmtree(new, ignore_errors=True)
    new.mkdir(parents=True)
    try:
        yield new
        replace_folder(folder, new)
    finally:
        shutil.rmtree(new, ignore_errors=True)


def build_once(folder: Path, build: Callable[[Path], None], names: Iterable[str] = ()) -> None:
    """Of the processes that want `folder`, one builds it while the others wait. If it dies, the next takes over.

    It is built again if one of the files `names` has changed. The first release's folders have no SUMS to tell by.
    """

    def fault() -> str | None:
        return damage(folder, list(names)) if (folder / SUMS).exists() else None

    if folder.exists() and not fault():
        return
    lock = FileLock(folder.with_suffix(".lock"))
    with waiting_for(f"another process to build {folder}"):
        held = lock.acquire()
    with held:
        if cause := fault():
            show(f"Rebuilding {folder}, which is damaged: {cause}.")
        if cause or not folder.exists():
            with publish(folder) as new:
                build(new)
                (new / SUMS).write_text("".join(checksums(sorted(new.iterdir()))))
    Path(lock.lock_file).unlink(missing_ok=True)
