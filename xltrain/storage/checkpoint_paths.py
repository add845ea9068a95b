"""Which path or URL the settings `resume`, `init` and `checkpoint` refer to, judged by file names alone.

This is the half of resolving a checkpoint that needs no torch, so the command line can refuse a wrong setting at once.
`xltrain.checkpoint.resolve` is the other half: it reads the files, and falls back from damaged ones.
"""

from __future__ import annotations

import csv
import os
from pathlib import Path

from xltrain._utils.console import nearest
from xltrain._utils.urls import is_url
from xltrain.errors import ConfigError
from xltrain.storage.mirror import Mirror
from xltrain.storage.remote import Remote, open_remote
from xltrain.storage.run_folder import (
    LAYOUT,
    SWEEP_TABLE,
    CheckpointFolder,
    RunFolder,
    is_checkpoint_folder,
    stored_path,
)

CHECKPOINT_KEYWORDS = ("best", "last", "average", "ema")
"""The values of `checkpoint` that choose among a run's checkpoints. Any other value is a path or a URL."""


def checkpoint_of_run(source: str, keyword: str | None, own_folder: Path) -> str:
    """The value of `checkpoint` that selects the weights to evaluate from the run that `source` names.

    Args:
        source: The value of `resume` or `init`: the path or URL of a run, or of a checkpoint.
        keyword: One of `CHECKPOINT_KEYWORDS`. None means `source` itself if that is a checkpoint, else `"best"`.
        own_folder: The folder of the present command. If `source` is that run, the keyword needs no path.
    """
    if is_url(source):
        return checkpoint_under(source, keyword)
    path = Path(source)
    if keyword is None and is_checkpoint(path):
        return source
    keyword = keyword or "best"
    folder = run_folder_of(path)
    if folder is None:
        raise _lone_file_error(keyword, source)
    if folder == own_folder:
        return keyword
    checkpoints = RunFolder(folder).checkpoints
    chosen = stored_path(checkpoints.named(keyword))
    if keyword in ("average", "ema") or chosen.exists():
        return str(chosen)
    return str(stored_path(checkpoints.last))


def last_behind_ema(value: str | os.PathLike[str]) -> str | None:
    """If `value` asks for a run's EMA, the name of the checkpoint that holds it: that run's last. Else None.

    It does so as the keyword, or as the path or URL of a run's `ema.pt`, which is no file.
    """
    if value == "ema":
        return "last"
    text, suffix = os.fspath(value), f"/{LAYOUT.checkpoints.named('ema')}"
    if not text.endswith(suffix) or os.path.exists(os.path.expanduser(text)):
        return None
    return f"{text.removesuffix(suffix)}/{LAYOUT.checkpoints.last}"


def candidate_checkpoints(path: Path) -> list[Path]:
    """The checkpoints on disk that `path` can mean, newest first. A run or its `last` means any of the run's."""
    path = stored_path(path)
    if path.name == "last" and (path.is_symlink() or is_checkpoint_folder(path)) and RunFolder.around(path):
        return CheckpointFolder(path.parent).newest_first()
    if not path.exists():
        return []
    if is_checkpoint_folder(path):
        return [path]
    if RunFolder(path).checkpoints.path.is_dir():
        return RunFolder(path).checkpoints.newest_first()
    if path.is_dir():
        return CheckpointFolder(path).newest_first()
    if path == CheckpointFolder(path.parent).last:
        return CheckpointFolder(path.parent).newest_first()
    return [path]


def is_checkpoint(path: Path) -> bool:
    """Whether `path` can be one checkpoint of either format, rather than a folder of runs or of checkpoints."""
    return path.is_file() or is_checkpoint_folder(path)


def run_folder_of(path: Path) -> Path | None:
    """The folder of the run that `resume=path` names or lies in; None for a checkpoint outside any run."""
    if not os.path.exists(path):
        advice = "Give a run folder, a checkpoint file, or auto."
        if match := nearest(path.name, [each.name for each in path.parent.glob("*")], cutoff=0.8):
            advice = f"Did you mean {path.with_name(match)}?"
        raise ConfigError(f"resume={path} does not exist. {advice}")
    refuse_foreign_folder(path)
    if RunFolder(path).is_run():
        return path
    # Given a file in `path`, `around` tells whether `path` is a run's `checkpoints/`.
    run = RunFolder.around(path if is_checkpoint(path) else path / "any")
    if run and (run.record.exists() or run.summary.exists()):
        return run.path
    if is_checkpoint(path):
        return None
    if inner := likeliest_run(path):
        raise ConfigError(f"resume={path} is not a run folder. Did you mean {inner}?")
    raise ConfigError(f"resume={path} is not a run folder. Give the folder that holds checkpoints/.")


def refuse_foreign_folder(path: Path) -> None:
    """If `path` is a folder of Lightning's checkpoints rather than of ours, say how to get at the weights."""
    if not path.is_dir() or RunFolder(path).record.exists() or candidate_checkpoints(path):
        return
    if any(path.glob("*/*_model_states.pt")) or any(path.glob("*_model_states.pt")):
        raise ConfigError(
            f"{path} is a DeepSpeed checkpoint, whose weights are in shards. Make one file of it with Lightning's "
            "convert_zero_checkpoint_to_fp32_state_dict, and give that to init."
        )
    if any(path.glob("*.distcp")):
        raise ConfigError(
            f"{path} is a checkpoint of torch.distributed, as Lightning's FSDP writes, whose weights are in shards. "
            "Make one file of it with `python -m lightning.pytorch.utilities.consolidate_checkpoint`, and give that "
            "to init."
        )
    files = sorted([*path.glob("*.ckpt"), *RunFolder(path).checkpoints.path.glob("*.ckpt")])
    if files:
        raise ConfigError(
            f"{path} holds Lightning's checkpoints, and no run of xltrain's. For the weights, give one file to init, "
            f"checkpoint or load, such as {files[-1]}."
        )


def likeliest_run(folder: Path) -> Path | None:
    """The run to suggest to someone who named a folder of runs: a sweep's best job, else the last run by name."""
    inner = [*_ranked_jobs(folder), *sorted(folder.glob("*"), reverse=True)]
    return next((path for path in inner if RunFolder(path).has_checkpoint() or RunFolder(path).record.is_file()), None)


def split_checkpoint_url(url: str) -> tuple[str, Path | None]:
    """Split a URL into a run's URL and a checkpoint's path in that run; `(url, None)` if it has no such form."""
    run_url, _, file = url.rpartition(f"/{LAYOUT.checkpoints.path}/")
    if "/" in file or not file.endswith(LAYOUT.checkpoints.last.suffix) or run_url.endswith(":/"):
        return url, None
    return run_url, LAYOUT.checkpoints.path / file


def checkpoint_under(url: str, keyword: str | None) -> str:
    """The URL of the `keyword` checkpoint of the run at `url`. None means `url` if that is a file, else `"best"`."""
    run_url, name = split_checkpoint_url(url)
    if name is not None and keyword is None:
        return url
    with open_remote("resume", run_url) as remote:
        is_file = remote.is_file()
    if not is_file:
        return f"{run_url}/{LAYOUT.checkpoints.named(keyword or 'best')}"
    if keyword is not None:
        raise _lone_file_error(keyword, url)
    return url


def require_checkpoint_url(url: str) -> None:
    """Refuse `checkpoint=url` if there is nothing at that URL."""
    with open_remote("checkpoint", url) as remote:
        if not (remote.is_file() or remote.list_files()):
            raise ConfigError(f"checkpoint={url} does not exist. Give best, last or a checkpoint file.")


def is_remote_ahead(remote: Remote, files: dict[Path, int], folder: RunFolder) -> bool:
    """Whether `resume=auto` will take its checkpoint from the remote copy, which has these `files`, not the disk."""
    if not LAYOUT.checkpoints.newest_among(files):
        return False
    if not folder.has_checkpoint():
        return True
    remote_step = max(LAYOUT.checkpoints.numbered_among(files), default=0)
    return remote_step > max(folder.checkpoints.numbered(), default=0) and Mirror(folder, remote).is_same_run()


def _lone_file_error(keyword: str, source: str) -> ConfigError:
    return ConfigError(f"checkpoint={keyword} needs a run folder, but {source} is a file on its own. Leave it out.")


def _ranked_jobs(sweep: Path) -> list[Path]:
    try:
        with open(sweep / SWEEP_TABLE, newline="", encoding="utf-8") as file:
            # The table puts a quote mark before a name that a spreadsheet would take for a formula.
            return [sweep / row["folder"].removeprefix("'") for row in csv.DictReader(file) if row.get("folder")]
    except (OSError, ValueError, csv.Error):
        return []
