"""Finds a task's rows: in the publishers' files, or on the hub."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mtnlg.errors import MtnlgError
from mtnlg_data.tables import Row, find
from mtnlg_eval.tasks.base import Data, File, Hub, Task


def load_data(tasks: Sequence[Task], folder: Path | None, shots: int) -> list[tuple[Task, Data]]:
    """From the hub if there is no folder. Every missing file is named at once."""
    if folder and not folder.is_dir():
        raise MtnlgError(f"{folder} is not a folder. Name the one that holds a folder for each task, such as piqa/.")
    named = [task for task in tasks if not _is_own(task)]
    if folder and (missing := [_how_to_get(task, folder) for task in named if not _first(task.files, folder)]):
        raise MtnlgError("\n".join(missing))
    return [(task, _load(task, folder, shots)) for task in tasks]


def _is_own(task: Task) -> bool:
    return Path(task.files[0].path).is_absolute()


def _how_to_get(task: Task, folder: Path) -> str:
    wanted, others = Path(task.files[0].path), " or ".join(file.path for file in task.files[1:])
    return (
        f"{task.name} has no data. Get {wanted.name} from {task.publisher}, and put it at {folder / wanted}, "
        f"plain or gzipped.{f' {others} will do too.' if others else ''}"
    )


def _load(task: Task, folder: Path | None, shots: int) -> Data:
    wants_shots = shots > 0 and task.takes_shots
    if _is_own(task):
        data = Data(rows=task.files[0].read(Path(task.files[0].path)), source=task.files[0].path)
    else:
        data = _from_files(task, folder, wants_shots) if folder else _from_hub(task, wants_shots)
    if not len(data.rows):
        raise MtnlgError(f"{data.source} has no items. Get it again.")
    if task.rows and len(data.rows) != task.rows:
        data.caveats.append(f"the data has {len(data.rows):,} rows, and the official split {task.rows:,}")
    if wants_shots:
        if task.shot_rows and data.shots is None:
            data.caveats.append("there is no training file, so shots come from the other scored items")
        elif task.shot_rows and data.shots is not None and len(data.shots) != task.shot_rows:
            data.caveats.append(f"shots come from {len(data.shots):,} examples, not the official {task.shot_rows:,}")
        if shots > (most := _most_shots(data.rows if data.shots is None else data.shots, shots)):
            raise MtnlgError(f"{task.name} has examples for {most:,} shots at most. Use a smaller --shots.")
    return data


def _most_shots(pool: Sequence[Row], enough: int) -> int:
    """One fewer than the different rows, since one of them may be the item itself."""
    different = set()
    for row in pool:
        different.add(repr(row))
        if len(different) > enough:
            break
    return max(len(different) - 1, 0)


def _from_files(task: Task, folder: Path, wants_shots: bool) -> Data:
    if not (found := _first(task.files, folder)):
        raise MtnlgError(_how_to_get(task, folder))
    file, path = found
    examples = _first(task.shot_files, folder) if wants_shots else None
    shots = examples[0].read(examples[1]) if examples else None
    return Data(rows=file.read(path), shots=shots, source=str(path), caveats=[file.caveat] if file.caveat else [])


def _first(files: Sequence[File], folder: Path) -> tuple[File, Path] | None:
    return next(((file, path) for file in files if (path := find(folder / file.path))), None)


def _from_hub(task: Task, wants_shots: bool) -> Data:
    hub = task.hub or _harness_hub(task)
    shots = _download(task, hub, hub.shots_split) if wants_shots and hub.shots_split else None
    return Data(rows=_download(task, hub, hub.split), shots=shots, source=f"{hub.path} ({hub.split}) on the hub")


def _harness_hub(task: Task) -> Hub:
    from mtnlg_eval.tasks.harness import read_definition

    named = read_definition(task)
    split = named.get("test_split") or named["validation_split"]
    return Hub(named["dataset_path"], named.get("dataset_name"), split, named.get("training_split"))


def _download(task: Task, hub: Hub, split: str) -> Sequence[Row]:
    import datasets

    try:
        rows = datasets.load_dataset(hub.path, hub.name, split=split, revision=hub.revision)
    except Exception as error:  # It raises its own, the hub client's and the HTTP client's.
        cause = str(error).strip().split("\n")[0].rstrip(".") or type(error).__name__
        raise MtnlgError(
            f"{task.name}: could not get {hub.path} from the hub ({cause}). "
            f"Without a network, use --data DIR with {task.files[0].path} from {task.publisher}."
        ) from None
    return hub.convert(list(rows)) if hub.convert else rows
