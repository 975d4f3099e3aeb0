"""A study's folder. One study uses it at a time, and only files that a study wrote are ever replaced."""

import errno
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from instrlens.errors import InputError
from instrlens.results import PAGE, check_writable, format_of, from_saved, read_json, write_atomic
from instrlens.studies.result import TABLES, Study

STORE = "store"
LOCK = ".instrlens.lock"
# How a file system says that it has no locks.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_FORMATS = {"study.json": Study.format, "study.previous.json": Study.format, "report.html": PAGE}
# A table has no mark of ours, so it is known by its first columns.
_COLUMNS = {
    "onsets.csv": b"model,dataset,status,layer,",
    "curves.csv": b"model,dataset,span,layer,",
    "comparisons.csv": b"model,task,method,",
    "sites.csv": b"model,dataset,layer,",
}


@contextmanager
def claim(
    out: str | os.PathLike[str], *, has_sites: bool = False, models: Iterable[str] = ()
) -> Iterator[Path]:
    """The folder `out`, made if it is missing, for this study alone until the block ends.

    The operating system holds the lock, and frees it when its process dies. The file itself means nothing.
    `has_sites` says that the study will write sites.csv, and `models` are the hub ids and folders that it will load.
    """
    if not isinstance(out, str | os.PathLike) or out == "":
        raise InputError(f"out must name a folder, not {out!r}.")
    folder = Path(os.path.expanduser(out)).absolute()
    _check_outputs(folder, [name for name in [*_FORMATS, *_COLUMNS] if has_sites or name != "sites.csv"])
    place = Path(os.path.realpath(folder))
    for model in models:
        if not os.path.exists(model) and place.is_relative_to(os.path.realpath(model)):
            raise InputError(
                f"The folder {folder} would be found in place of the model {model}. Choose another out."
            )
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another study is running in {folder}. Wait for it to end, or choose another out."
        ) from None
    except (OSError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
            raise InputError(f"Can't lock {folder / LOCK}: {error.strerror}. Choose another out.") from error
        warnings.warn(
            f"The file system of {folder} has no locks. Start no other study there until this one ends.",
            stacklevel=2,
        )
    try:
        yield folder
    finally:
        lock.release()


def _check_outputs(folder: Path, names: list[str]) -> None:
    """Refuse unless the outputs can be written, and would replace nothing but a study's."""
    for name in names:
        check_writable(path := folder / name)
        if path.exists() and not _is_ours(path):
            raise InputError(
                f"The study would replace {path}, which is not a study's. Move it, or choose another out."
            )
    check_writable(folder / STORE / "step.json")


def _is_ours(path: Path) -> bool:
    if path.name in _FORMATS:
        return format_of(path) == _FORMATS[path.name]
    with path.open("rb") as file:
        return _COLUMNS[path.name] in file.read(500)


def write(folder: Path, study: Study) -> Path | None:
    """Write the outputs. If a cell that had a result has now failed, keep the old result and give its path."""
    path = folder / "study.json"
    kept = None
    if study.failures and _finished(path) & {cell._name for cell in study.failures}:
        write_atomic(kept := folder / "study.previous.json", path.read_bytes(), like=path)
    study.save(path)
    study.save_html(folder / "report.html")
    for table in TABLES:
        if not study.to_frame(table=table).empty:
            study.save_csv(folder / f"{table}.csv", table=table)
        elif (stale := folder / f"{table}.csv").is_file() and _is_ours(stale):
            stale.unlink()  # It would pass for this run's.
    return kept


def _finished(path: Path) -> set[str]:
    with suppress(InputError, AttributeError):
        old = from_saved(Study, read_json(path), str(path))
        return {cell._name for cell in old._cells if cell.result}
    return set()
