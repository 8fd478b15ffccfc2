"""Write a folder so that it is whole or absent, whenever the writer is stopped."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from lowvram_init.checkpoint.sources.exported import MANIFEST, STAGING
from lowvram_init.errors import BudgetError, OptionError

_LOCK, _REPLACED = ".lowvram-lock", ".lowvram-replaced"


def _beside(out: Path, ending: str) -> Path:
    """A mount point's parent is another disk, which may be small or read-only, so there the path is inside it."""
    is_apart = out.is_dir() and (os.path.ismount(out) or not os.access(out.parent, os.W_OK))
    return (out if is_apart else out.parent) / f".{out.name}{ending}"


def is_leftover(relative: Path) -> bool:
    """Whether a path inside the folder is only of the writing."""
    return relative.parts[0].endswith((STAGING, _LOCK, _REPLACED))


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """One writer for each folder. Errors of the disk become ours."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(_beside(out, _LOCK)):
            yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise BudgetError(f"The disk filled up while writing {out}. Free some space and run again.") from error
        raise OptionError(f"Cannot write {out} ({error}). Choose a folder that you may write to.") from error


@contextlib.contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Gives an empty folder, which takes the place of `out` if nothing is raised. The caller holds the lock."""
    staging = _beside(out, STAGING)
    _clear_leftovers(out)
    _clear_dead_writers_leftovers(out)
    try:
        staging.mkdir()
        yield staging
        if not _renamed(staging, out):
            _move_contents(staging, out)
    finally:
        _clear_leftovers(out)


def _clear_leftovers(out: Path) -> None:
    replaced = _beside(out, _REPLACED)
    if replaced.exists() and not out.exists():
        replaced.rename(out)
    for leftover in (_beside(out, STAGING), replaced):
        shutil.rmtree(leftover, ignore_errors=True)


def _clear_dead_writers_leftovers(out: Path) -> None:
    """A start that was killed may have had other options, so that its own folder is never written again."""
    leftovers = [path for ending in (STAGING, _REPLACED) for path in out.parent.glob(f".?*{ending}")]
    for other in {path.with_name(path.stem[1:]) for path in leftovers} - {out}:
        with contextlib.suppress(Timeout, OSError), FileLock(_beside(other, _LOCK), timeout=0):
            _clear_leftovers(other)


def _renamed(staging: Path, out: Path) -> bool:
    """False where `out` itself must stay: a shell stands in it, or it is a mount point."""
    if out.exists():
        if staging.parent == out or Path.cwd().is_relative_to(out):
            return False
        try:
            out.rename(_beside(out, _REPLACED))
        except OSError as error:
            if error.errno != errno.EBUSY:  # a bind mount shows only so
                raise
            return False
    staging.rename(out)
    return True


def _move_contents(staging: Path, out: Path) -> None:
    """The manifest goes first and comes last, so that a mixture never loads."""
    for old in sorted(out.iterdir(), key=lambda path: path.name != MANIFEST):
        if is_leftover(old.relative_to(out)):
            continue
        if old.is_dir():
            shutil.rmtree(old)
        else:
            old.unlink()
    for new in sorted(staging.iterdir(), key=lambda path: path.name == MANIFEST):
        shutil.move(new, out / new.name)
