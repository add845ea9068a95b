"""Warns when a resumed run validates on other data than its best checkpoint was chosen by."""

from __future__ import annotations

from typing import Any

from xltrain._patterns import some
from xltrain.app.config import _identity, _record
from xltrain.app.config._keys import flatten
from xltrain.app.config._secrets import without_secrets
from xltrain.hooks import Run
from xltrain.run_folder import RunFolder

_LIMIT = "engine.limit_val_batches"


def warn_of_other_data(run: Run, written: dict[str, Any]) -> None:
    """Call it before `written`, this start's config, takes the place of the saved one."""
    if run.resumed_from is None or run.best is None or not run.validates:
        return
    folder = RunFolder.around(run.resumed_from)
    record = folder and _record.read(folder.path)
    if not record:
        return
    before, now = (flatten(without_secrets(config)) for config in (record.written(), written))
    is_limited = now.get(_LIMIT) is not None
    changed = [key for key in _identity.differences(before, now) if _chooses_the_data(key, is_limited)]
    if changed:
        run.warn(
            f"The validation data may have changed ({some(changed)}), but the best checkpoint, of step "
            f"{run.best['step']:,}, keeps its figure from the earlier data, and new figures are held against that. "
            f"So are early stopping's. To judge by the new data alone, start a new run with init={run.resumed_from}.",
            f"validation data at step {run.step}",
        )


def _chooses_the_data(key: str, is_limited: bool) -> bool:
    if key == _LIMIT or f"{key}.".startswith("dataset.val."):
        return True
    # A limit counts batches.
    return is_limited and key in ("loader.batch_size", "loader.val.batch_size", "loader.val.shuffle")
