"""Sharded checkpoints in a remote copy: which process moves which bytes, and what a fault leaves behind."""

import collections
import json
import os
import shutil
import signal
import tarfile
from pathlib import Path

import fsspec
import pytest
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem

import xltrain as xt
from tests import s3
from tests.distributed.models import Tied, fit, own, place
from tests.distributed.test_format_2 import SIX, STORED, assert_carried_on, flip, job, terminate
from tests.ranks import Ranks, on_ranks
from tests.released import programs_477ae4a as programs
from tests.released.test_stored_runs import ROUNDING, unpack, weights_in
from tests.support import At, assert_same, engine, quietly, summary
from xltrain.callbacks import EMA, Checkpoint
from xltrain.checkpoint import sharded, transfer
from xltrain.checkpoint.formats import read_checkpoint
from xltrain.engine import remote_copy
from xltrain.storage import shard_store

slow = pytest.mark.slow


class Counted(LocalFileSystem):
    """A disk under `counted://`, which adds up the bytes of shards that this process moves, by key."""

    protocol = "counted"
    up, down = collections.Counter(), collections.Counter()
    before_put = staticmethod(lambda path: None)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("counted://"))

    def put_file(self, file, path, **options):
        Counted.before_put(path)
        super().put_file(file, path, **options)
        self._count(self.up, path.removesuffix(".partial"), os.path.getsize(file))

    def get_file(self, path, file, **options):
        super().get_file(path, file, **options)
        self._count(self.down, path, os.path.getsize(file))

    def cat_file(self, path, start=None, end=None, **options):
        content = super().cat_file(path, start, end, **options)
        self._count(self.down, path, len(content))
        return content

    def _count(self, counter, path, size):
        if "pieces-" in path:
            counter[Path(path).name.lstrip(".")] += size


fsspec.register_implementation("counted", Counted, clobber=True)


@pytest.fixture(scope="module")
def unbroken():
    return job(None, "replicate", resume=None)


def own_disk(root, name):
    """This rank's run folder, on a stand-in host that sees no other's. No file of shards may be sent to it."""
    send = transfer._send_file

    def send_no_shards(comm, content, target):
        assert content is None or "pieces-" not in content.name or "/average/" in content.name  # Rank 0 computes it.
        return send(comm, content, target)

    transfer._send_file = send_no_shards
    if place()[0]:
        transfer._is_visible = lambda path: False
        transfer._fingerprint = lambda path: None
    return root / f"{name}-{place()[0]}"


def index(copy, name="last"):
    return json.loads((copy / f"checkpoints/{name}.pt").read_bytes())["files"]


def assert_tidy(copy):
    """The store has the files that the indexes name, and no others."""
    named = [json.loads(file.read_bytes())["files"] for file in copy.rglob("checkpoints/*.pt")]
    stored = {file.name: file.stat().st_size for file in (copy / "checkpoints/shards").iterdir()}
    assert stored == {key: size for files in named for key, size in files.values()}


def counted_job(root, name, is_shared, stop, copy="copy", **settings):
    folder = root / name if is_shared else own_disk(root, name)
    return job(folder, "fsdp", stop, remote=f"counted://{root}/{copy}", **settings), Counted.up, Counted.down


@slow
@pytest.mark.parametrize("is_shared", [False, True])
def test_each_rank_moves_its_own_file_once(tmp_path, unbroken, is_shared):
    copy = tmp_path / "copy"
    first = on_ranks(2, counted_job, tmp_path, "first", is_shared, 3)
    last = index(copy)
    for rank, (_, up, down) in enumerate(first):
        key, size = last[f"pieces-{rank}.bin"]
        assert index(copy, "best")[f"pieces-{rank}.bin"] == [key, size]
        assert all(key.endswith(f"pieces-{rank}.bin") for key in up) and not down
        assert set(up.values()) == {size} and len(up) <= 3
    for rank, (found, _, down) in enumerate(on_ranks(2, counted_job, tmp_path, "empty", is_shared, 5)):
        assert_carried_on(found, unbroken)
        key, size = last[f"pieces-{rank}.bin"]
        assert down.pop(key) == size and sum(down.values()) < size / 10  # Rank 0 has the tensors that are not sharded.
    names = {each.name for each in (copy / "checkpoints").iterdir()}
    assert names == {"last.pt", "best.pt", "step-000000004.pt", "step-000000005.pt", "shards"}
    assert_tidy(copy)
    assert_same(xt.load(copy.as_uri(), "last", task=Tied(8)), unbroken[0], 1e-5)
    if is_shared:
        shutil.rmtree(copy)
    else:
        assert len(list((tmp_path / "empty-1/checkpoints/shards").iterdir())) == 2
        assert not list((tmp_path / "empty-0").rglob("*pieces-1*"))
    assert_same(xt.load(tmp_path / ("empty" if is_shared else "empty-0"), "last", task=Tied(8)), unbroken[0], 1e-5)


def with_several_best(root, name, parallel, **settings):
    settings |= {"parallel": parallel, "accumulate_grad_batches": 6 // place()[1]}
    settings |= {"run_dir": own_disk(root, name), "remote": f"counted://{root}/{name}"}
    fit(Tied(8), SIX, SIX, max_epochs=3, callbacks=[Checkpoint(keep_best=2)], **settings)
    tested = [engine(**settings).evaluate(Tied(8), own(SIX), each) for each in ("best", "average")]
    Counted.down.clear()
    weights = fit(Tied(8), init=settings["remote"], max_steps=0, parallel=parallel)[0]
    return [each["test/loss"] for each in tested], weights, sum(Counted.down.values())


@slow
def test_hosts_of_their_own_test_the_best_and_the_average_and_init_takes_only_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "_send_file", transfer._send_file)  # It is put back afterwards.
    losses, weights, _ = with_several_best(tmp_path, "whole", "replicate")
    for found in on_ranks(2, with_several_best, tmp_path, "split", "fsdp"):
        assert found[0] == pytest.approx(losses, abs=1e-5)
        assert_same(found[1], weights, 1e-5)
        assert found[2] == pytest.approx(sum(each.nbytes for each in Tied(8).parameters()) / 2, rel=0.05)


def branch(root):
    with pytest.raises(xt.ConfigError, match=r"Rank 1 does not see .* engine\.remote"):
        job(own_disk(root, "refused"), "fsdp")
    return counted_job(root, "branch", False, 3, "branch", resume=f"counted://{root}/copy/checkpoints/last.pt")


@slow
def test_another_number_of_hosts_branches_off_into_a_copy_that_stands_alone(tmp_path, unbroken):
    on_ranks(2, counted_job, tmp_path, "first", False, 3)
    on_ranks(3, branch, tmp_path)
    shutil.rmtree(tmp_path / "copy")
    assert_tidy(tmp_path / "branch")
    assert read_checkpoint(tmp_path / "branch-0/checkpoints/best.pt")["step"] == 3
    assert_carried_on(on_ranks(3, counted_job, tmp_path, "branch", False, 5, "branch")[2][0], unbroken)


def with_an_outage_on_rank_1(root, after):
    def down(path):
        raise ConnectionError("the line is down")

    if after:
        counted_job(root, "run", False, after)
    if place()[0]:
        Counted.before_put = lambda path: "pieces-" in path and down(path)
    with pytest.raises(xt.CheckpointError, match=r"the line is down \(on rank 1\)"):
        counted_job(root, "run", False, 3)


@slow
@pytest.mark.parametrize("host_is_lost", [False, True])
def test_a_host_that_cannot_upload_leaves_the_copy_at_the_checkpoint_before(tmp_path, unbroken, host_is_lost):
    on_ranks(2, with_an_outage_on_rank_1, tmp_path, 2)
    assert summary(tmp_path / "run-0")["status"] == "failed" and not (tmp_path / "copy/summary.json").exists()
    assert [read_checkpoint(tmp_path / f"copy/checkpoints/{name}.pt")["step"] for name in ("last", "best")] == [2, 2]
    if host_is_lost:
        shutil.rmtree(tmp_path / "run-1")
    assert_carried_on(on_ranks(2, counted_job, tmp_path, "run", False, 5)[1][0], unbroken)
    warnings = " ".join(summary(tmp_path / "run-0")["warnings"])
    assert ("Using the newest intact checkpoint" in warnings) == host_is_lost
    assert read_checkpoint(tmp_path / "copy/checkpoints/best.pt")["step"] == 5


def killed_in_its_upload(root):
    if place()[0]:
        Counted.before_put = lambda path: "pieces-" in path and os.kill(os.getpid(), signal.SIGKILL)
    counted_job(root, "run", True, 1)


@slow
def test_on_a_shared_disk_rank_0_uploads_for_a_rank_that_has_died(tmp_path):
    Ranks(2, killed_in_its_upload, tmp_path).outcomes(60)
    assert read_checkpoint(tmp_path / "copy/checkpoints/last.pt")["step"] == 1


@slow
@pytest.mark.parametrize("damage", [flip, Path.unlink])
def test_hosts_fall_back_together_from_a_damaged_file(tmp_path, unbroken, damage):
    on_ranks(2, counted_job, tmp_path, "first", False, 3)
    damage(tmp_path / "copy/checkpoints/shards" / index(tmp_path / "copy")["pieces-1.bin"][0])
    assert_carried_on(on_ranks(2, counted_job, tmp_path, "empty", False, 5)[1][0], unbroken)
    assert "intact checkpoint: counted://" in " ".join(summary(tmp_path / "empty-0")["warnings"])
    assert_same(read_checkpoint(tmp_path / "copy/checkpoints/last.pt")["model"], unbroken[0], 1e-5)


def with_a_bucket_each(root):
    with pytest.raises(xt.ConfigError, match=r"all hosts upload there.*\(on rank 1\)"):
        counted_job(root, "run", False, 1, f"copy-{place()[0]}")


@slow
def test_a_remote_that_is_not_the_same_for_all_hosts_is_refused(tmp_path):
    on_ranks(2, with_a_bucket_each, tmp_path)


def on_s3(root, name, environment, stop):
    os.environ.update(environment)
    fsspec.config.set_conf_env(fsspec.config.conf)
    callbacks = [EMA(0.5), Checkpoint(), At(stop, terminate, rank=1)]
    if not stop:
        callbacks.append(At(range(3), lambda run: pytest.fail("trained again")))
    try:
        return job(own_disk(root, name), "fsdp", remote=f"s3://{s3.BUCKET}/shards", callbacks=callbacks)
    except xt.Interrupted:
        return None


@slow
def test_s3_gets_all_shards_after_a_signal_and_serves_byte_ranges(tmp_path, unbroken):
    with s3.Server() as server:
        assert on_ranks(2, on_s3, tmp_path, "first", server.environment, 2) == [None, None]
        assert_carried_on(on_ranks(2, on_s3, tmp_path, "empty", server.environment, 0)[1], unbroken)


def test_wherever_the_uploads_stop_the_copy_is_whole_also_when_a_step_is_saved_again(tmp_path, monkeypatch):
    copy, seen = tmp_path / "copy", set()

    def inspect(path):
        for file in copy.glob("checkpoints/*.pt"):
            state = read_checkpoint(file)
            seen.add((state["step"], state["save_id"]))

    monkeypatch.setattr(Counted, "before_put", staticmethod(inspect))
    job(tmp_path / "run", "fsdp", 2, remote=f"counted://{copy}")
    archived = read_checkpoint(copy / "checkpoints/last.pt")["model"]
    job(
        tmp_path / "new",
        "fsdp",
        2,
        remote=f"counted://{copy}",
        resume=f"counted://{copy}/checkpoints/step-000000001.pt",
    )
    assert len([step for step, _ in seen if step == 2]) == 2
    assert_tidy(copy)
    assert_same(xt.load(f"file://{copy}/previous/1/checkpoints/last.pt", task=Tied(8)), archived)


def test_a_folder_without_an_index_is_uploaded_and_the_copy_serves_as_a_run_folder(tmp_path, unbroken):
    copy = tmp_path / "copy"
    job(shutil.copytree(STORED, tmp_path / "run", symlinks=True), "fsdp", 3, remote=copy.as_uri())
    assert_tidy(copy)
    job(tmp_path / "elsewhere", "fsdp", 3, resume=copy)
    shutil.rmtree(copy)
    assert_carried_on(job(tmp_path / "elsewhere", "replicate"), unbroken)


def test_an_index_that_leads_out_of_the_store_or_is_of_a_later_release_is_refused(tmp_path):
    file = tmp_path / "last.pt"
    file.write_text(json.dumps({"xltrain_index": 1, "files": {"../state.pt": ["0" * 32 + "-../state.pt", 1]}}))
    with pytest.raises(xt.ConfigError, match="no intact checkpoint"):
        xt.load(file.as_uri(), task=Tied(8))
    file.write_text(json.dumps({"xltrain_index": 2, "files": {}}))
    with pytest.raises(xt.ConfigError, match="version 2.*Upgrade"):
        xt.load(file.as_uri(), task=Tied(8))


def from_the_released_tars(root, stop):
    def on_own_disk(folder):
        task, loader, settings = programs.sharded(folder)
        return task, loader, {**settings, "remote": f"counted://{root}/stopped-copy"}

    def inspect(path):
        assert read_checkpoint(root / "stopped-copy/checkpoints/last.pt")["step"] >= 24

    if place()[0]:
        transfer._is_visible, transfer._fingerprint = lambda path: False, lambda path: None
    else:
        Counted.before_put = inspect
    (folder := root / f"until-{stop}-{place()[0]}").mkdir()
    with quietly():
        programs.fit(on_own_disk, folder, stop)


@slow
def test_the_tars_of_a_release_resume_and_give_way_to_newer_saves(tmp_path):
    unpack("477ae4a/remote-sharded", tmp_path)
    copy = tmp_path / "stopped-copy"
    on_ranks(2, from_the_released_tars, tmp_path, 26)
    tars = {file.stem for file in copy.glob("checkpoints/*.pt") if tarfile.is_tarfile(file)}
    assert "step-000000024" in tars and "last" not in tars
    on_ranks(2, from_the_released_tars, tmp_path, 0)
    assert json.loads((tmp_path / "until-0-0/seen-0.jsonl").read_text().splitlines()[-1])[1] == 29
    for name in ("last", "best"):
        assert_same(weights_in(copy, name), weights_in(tmp_path / "unbroken", name), ROUNDING)


def refused_without_its_copy(root):
    with pytest.raises(xt.ConfigError, match="no intact checkpoint"):
        counted_job(root, "run", False, 5)


@slow
def test_a_run_that_loses_a_host_before_its_first_upload_starts_again(tmp_path, unbroken):
    on_ranks(2, with_an_outage_on_rank_1, tmp_path, 0)
    shutil.rmtree(tmp_path / "run-1")
    assert_carried_on(on_ranks(2, counted_job, tmp_path, "run", False, 5)[1][0], unbroken)
    assert "starts again" in " ".join(summary(tmp_path / "run-0")["warnings"])
    assert (tmp_path / "run-0/previous/1/checkpoints/last/pieces-0.bin").exists()
    shutil.rmtree(tmp_path / "run-1")
    shutil.rmtree(tmp_path / "copy")  # That is no accident of a host's, so training must not begin anew.
    on_ranks(2, refused_without_its_copy, tmp_path)


def branch_whose_source_goes(root):
    class Removing(xt.Callback):
        def on_step_end(self, run):
            shutil.rmtree(root / "copy", ignore_errors=True)

    remote_copy._POLL_SECONDS = 600  # So the background upload begins only at the end.
    callbacks = [EMA(0.5), Checkpoint(monitor="val/loss", mode="max"), Removing()]
    counted_job(root, "branch", False, 5, "branch", resume=f"counted://{root}/copy", callbacks=callbacks)


def with_its_first_as_best(root):
    counted_job(root, "first", False, 3, callbacks=[EMA(0.5), Checkpoint(monitor="val/loss", mode="max")])


@slow
def test_a_branch_needs_its_source_no_longer_once_it_trains(tmp_path):
    on_ranks(2, with_its_first_as_best, tmp_path)
    best = read_checkpoint(tmp_path / "copy/checkpoints/best.pt")
    on_ranks(2, branch_whose_source_goes, tmp_path)
    for folder in ("branch", "branch-0"):
        assert_same(read_checkpoint(tmp_path / folder / "checkpoints/best.pt")["model"], best["model"])


def from_rank_0s_disk(root):
    transfer._fingerprint = lambda path: place()[0]
    source = root / "downloaded-0"
    if place()[0]:
        read_index = shard_store.read_index
        shard_store.read_index = lambda path: {} if path.is_relative_to(source) else read_index(path)
    return job(None, "fsdp", resume=source)


@slow
def test_a_downloaded_copy_serves_hosts_that_do_not_see_it(tmp_path, unbroken):
    job(tmp_path / "run", "fsdp", 3, remote=(tmp_path / "downloaded-0").as_uri())
    assert_carried_on(on_ranks(2, from_rank_0s_disk, tmp_path)[1], unbroken)


@slow
def test_a_downloaded_copy_keeps_its_earlier_runs_when_a_new_one_starts_there(tmp_path):
    copy = tmp_path / "copy"
    earlier = [job(tmp_path / f"{stop}", "fsdp", stop, resume=None, remote=copy.as_uri())[0] for stop in (1, 2)]
    job(copy, "fsdp", 1, resume=None)
    for number, weights in enumerate(earlier, 1):
        assert_same(read_checkpoint(copy / f"previous/{number}/checkpoints/last.pt")["model"], weights)
    alone = shutil.copy(copy / "previous/2/checkpoints/last.pt", tmp_path / "alone.pt")
    for source in (alone, alone.as_uri()):
        with pytest.raises(xt.ConfigError, match="an index.*shards/"):
            xt.load(source, task=Tied(8))


def test_a_checkpoint_that_the_user_has_put_aside_is_uploaded_as_files(tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run", symlinks=True)
    shutil.copytree(run / "checkpoints/last", run / "checkpoints/mine/third")
    job(run, "fsdp", 3, remote=(tmp_path / "copy").as_uri())
    assert read_checkpoint(tmp_path / "copy/checkpoints/mine/third")["step"] == 3


def stopped_in_a_download(root):
    def get_file(self, path, file, **options):
        if "pieces-0" in path:
            raise KeyboardInterrupt
        LocalFileSystem.get_file(self, path, file)

    Counted.get_file = get_file
    with pytest.raises((KeyboardInterrupt, xt.PeerError)):
        counted_job(root, "empty", True, 5)


@slow
def test_ctrl_c_in_a_download_ends_all_ranks(tmp_path):
    on_ranks(2, counted_job, tmp_path, "first", True, 1)
    assert Ranks(2, stopped_in_a_download, tmp_path).outcomes(30) == [None, None]


def with_a_source_that_moves_on(root):
    verify = sharded.verify_files

    def verify_and_lose(*arguments):
        verify(*arguments)
        dist.barrier()
        shutil.rmtree(root / "copy/checkpoints/shards", ignore_errors=True)

    sharded.verify_files = verify_and_lose
    with pytest.raises((xt.ConfigError, xt.PeerError)) as caught:
        fit(Tied(8), init=(root / "copy").as_uri(), max_steps=0, parallel="fsdp")
    return str(caught.value)


@slow
def test_a_checkpoint_that_is_deleted_while_it_loads_is_refused(tmp_path):
    job(tmp_path / "run", "fsdp", 1, remote=(tmp_path / "copy").as_uri())
    assert "was deleted while" in Ranks(2, with_a_source_that_moves_on, tmp_path).outcomes(30)[1]


def test_a_copy_that_a_run_has_trained_in_is_not_resumed_from_its_older_indexes(tmp_path):
    copy, settings = tmp_path / "copy", {"parallel": "fsdp", "val": None}
    fit(Tied(), run_dir=tmp_path / "first", remote=str(copy), max_steps=2, **settings)
    with pytest.raises(xt.ConfigError, match=f"give resume=file://{copy}"):
        fit(Tied(), run_dir=copy, remote=str(copy), resume=copy, max_steps=4, **settings)
    fit(Tied(), run_dir=copy, resume=copy, max_steps=4, **settings)
    for source in ("resume", "init"):
        with pytest.raises(xt.ConfigError, match="newest checkpoint, of step 4, is a folder"):
            fit(Tied(), run_dir=tmp_path / source, max_steps=6, **{source: f"file://{copy}"}, **settings)
