"""Collectives in a step equal a plain loop over the joined batches, or are refused before a weight changes."""

import copy
import itertools
import os
import random
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

import xltrain as xt
from tests.ranks import Ranks, on_ranks
from xltrain.distributed.mesh import Launch
from xltrain.distributed.process_group import GlooCommunicator
from xltrain.distributed.step_exchange import StepExchange
from xltrain.experiments import contrastive

SKIP = "leaves the step before its gathers"


def engine(**settings):
    defaults = {"accel": "cpu", "max_epochs": 1, "progress": False, "timeout": "60s", "num_sanity_val_steps": 0}
    return xt.Engine(**defaults | settings)


class Own(IterableDataset):
    """The batches of this rank."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def own(batches):
    return xt.Data(DataLoader(Own(batches), batch_size=None), shard="self")


class Towers(xt.Task):
    """Finds each row's partner among all rows. A batch has the two views, and a mask of the rows that have a loss."""

    def __init__(self, norm=nn.BatchNorm1d, phases=False):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Sequential(nn.Linear(6, 8, bias=False), norm(8, momentum=None))
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8, bias=False), norm(8), nn.Tanh()) for _ in range(2))
        self.keys = nn.Linear(6, 8, bias=False)
        self.phases = phases
        self.double()

    def gathered(self, tensor):
        return self.run.gather(tensor, return_offset=True)

    def step(self, batch):
        if isinstance(batch, str):
            return xt.Out(None, weight=0)
        x, y, mask = batch
        hidden = self.first(x)
        for block in self.blocks:
            hidden = block(hidden)
        keys, offset = self.gathered(self.keys(y))
        masks, _ = self.gathered(mask)
        assert torch.equal(masks[offset : offset + len(x)], mask)
        losses = F.cross_entropy(hidden @ keys.T, offset + torch.arange(len(x)), reduction="none")
        return xt.Out(losses[mask].mean(), weight=mask.sum())

    def predict_step(self, batch):
        return self.run.gather(batch[0].argmax(1).short())

    def optimizers(self, make):
        groups = [[*self.first.parameters(), *self.blocks.parameters()], self.keys.parameters()]
        groups = groups if self.phases else [self.parameters()]
        made = [torch.optim.SGD(group, lr=0.1, momentum=0.5) for group in groups]
        return (
            [xt.Phase(name, each, self.step) for name, each in zip("ab", made, strict=True)] if self.phases else made[0]
        )


def random_batches(seed, world, most=4):
    """Each rank's batches. Ranks run out at different times, one may have none, and some batches have weight 0."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    lengths = [most, *(rng.randint(0, most) for _ in range(world - 1))]
    lengths[-1] *= seed % 2
    by_rank = []
    for rank, length in enumerate(lengths):
        by_rank.append([])
        for _ in range(length):
            rows, kind = rng.randint(1 if rank else 3, 5), rng.randrange(5) if rank else 2
            x, y = torch.randn(2, rows, 6, generator=generator, dtype=torch.float64)
            by_rank[-1].append((x, y, torch.full((rows,), kind > 1)) if kind else SKIP)
    rng.shuffle(by_rank)
    return by_rank


def joined(by_rank):
    columns = ([each for each in column if isinstance(each, tuple)] for column in itertools.zip_longest(*by_rank))
    return [[torch.cat(parts) for parts in zip(*column, strict=True)] for column in columns]


def plain_loop(batches, accumulate, phases):
    """The final state and validation loss, with no engine."""
    task = Towers(phases=phases)
    task.gathered = lambda tensor: (tensor, 0)
    made = task.optimizers(None)
    for start in range(0, len(batches), accumulate):
        for optimizer in [phase.optimizer for phase in made] if phases else [made]:
            outs = list(map(task.step, batches[start : start + accumulate]))
            task.zero_grad()
            (sum(out.loss * out.weight for out in outs) / sum(out.weight for out in outs)).backward()
            optimizer.step()
    outs = list(map(task.eval().step, batches))
    return task.state_dict(), (sum(out.loss * out.weight for out in outs) / sum(out.weight for out in outs)).item()


def gap(task, expected):
    xt.Fsdp.gather(task)
    state = task.state_dict()
    assert list(state) == list(expected)
    return max((state[name] - expected[name]).abs().max().item() for name in state)


def train_on_random_batches():
    rank, world = rank_and_world()
    cases = itertools.product(("replicate", "fsdp"), (False, True), (1, 3))
    for seed, (parallel, recompute, accumulate) in enumerate(cases):
        phases, torchs = seed % 3 == 0, seed % 4 == 1
        by_rank = random_batches(seed + seed // 2, world)
        task, data = Towers(nn.SyncBatchNorm if torchs else nn.BatchNorm1d, phases), own(by_rank[rank])
        settings = {"parallel": parallel, "recompute": recompute, "accumulate_grad_batches": accumulate}
        result = engine(**settings, sync_batchnorm=not torchs, nonfinite="skip").fit(task, data, data)
        state, loss = plain_loop(joined(by_rank), accumulate, phases)
        assert gap(task, state) < 1e-9, settings
        assert result.metrics["val/loss"] == pytest.approx(loss, abs=1e-6)
        assert not any("forward" in vars(module) for module in task.modules())


def rank_and_world():
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


@pytest.mark.slow
def test_gathers_and_batchnorm_equal_a_plain_loop_whatever_batches_the_ranks_have():
    on_ranks(3, train_on_random_batches)


class Routed(Towers):
    """A batch of an odd size leaves the first block out."""

    def step(self, batch):
        x, y, _ = batch
        hidden = self.first(x)
        keys, _ = self.gathered(self.blocks[0](hidden) if len(x) % 2 == 0 else hidden)
        return (self.keys(y) @ keys.T).logsumexp(1).mean()


def train_with_routing():
    rank, _ = rank_and_world()
    x, y = torch.randn(2, 5, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    rows, task, plain = [slice(3), slice(3, 5)][rank], Routed(), Routed()
    engine(parallel="fsdp", sync_batchnorm=True).fit(task, own([(x[rows], y[rows], x[rows])]))
    hidden = plain.first(x)
    (plain.keys(y) @ torch.cat([hidden[:3], plain.blocks[0](hidden[3:])]).T).logsumexp(1).mean().backward()
    plain.optimizers(None).step()
    assert gap(task, plain.state_dict()) < 1e-9


def train_with_a_global_batch():
    """Five batches a step are dealt as 3 and 2, and each epoch policy ends on a step of one batch."""
    x, y = torch.randn(2, 33, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    rows = torch.utils.data.TensorDataset(x, y, torch.ones(33, dtype=torch.bool))
    micro_batches = [rows[start:stop] for start, stop in itertools.pairwise([0, 6, 12, 15, 21, 27, 30, 33])]
    state, _ = plain_loop(micro_batches, 3, phases=False)
    for epoch in (xt.Length(), xt.Steps(3), xt.Exhaust()):
        task = Towers()
        engine(global_batch_size=15, sync_batchnorm=True, epoch=epoch).fit(task, DataLoader(rows, 3))
        assert gap(task, state) < 1e-9, epoch


def train_unevenly():
    train_with_routing()
    train_with_a_global_batch()


@pytest.mark.slow
def test_ranks_may_run_other_blocks_and_other_numbers_of_micro_batches():
    on_ranks(2, train_unevenly)


class Contrastive(contrastive.Contrastive):
    """The bundled task, with views that do not depend on the process."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(width=8)

    def optimizers(self, make):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def train_contrastive(batch_size, count, **settings):
    views = itertools.cycle([lambda images: images, lambda images: images.roll(1, -1)])
    augment, contrastive.augment = contrastive.augment, lambda images: next(views)(images)
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(count, 1, 28, 28, generator=generator)
    loader = DataLoader(torch.utils.data.TensorDataset(images, torch.arange(count) % 3), batch_size)
    task = Contrastive()
    try:
        result = engine(sync_batchnorm=True, **settings).fit(task, loader, loader)
    finally:
        contrastive.augment = augment
    xt.Fsdp.gather(task)
    return {name: value.cpu() for name, value in task.state_dict().items()}, result.metrics["val/recall_at_1"]


def train_contrastive_both_ways(batch_size):
    return [train_contrastive(batch_size, 53, parallel=parallel) for parallel in ("replicate", "fsdp")]


def largest_gap(state, expected):
    return max((state[name] - value).abs().max().item() for name, value in expected.items())


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 3])
def test_the_contrastive_task_with_an_uneven_last_step_equals_one_process(world):
    expected, recall = train_contrastive(24, 53)
    for outcomes in on_ranks(world, train_contrastive_both_ways, 24 // world):
        for state, found in outcomes:
            assert largest_gap(state, expected) < 1e-5
            assert found == pytest.approx(recall)


@pytest.mark.xla
@pytest.mark.slow
def test_the_contrastive_task_on_xla_equals_the_cpu():
    expected, recall = train_contrastive(24, 56)
    state, found = train_contrastive(24, 56, accel="xla_cpu")
    assert largest_gap(state, expected) < 1e-4
    assert found == pytest.approx(recall)


def gather_on_xla_hosts():
    task = Scripted(lambda task, hidden: task.run.gather(hidden))
    with pytest.raises(xt.ConfigError, match="all hosts' rows in one batch"):
        engine(accel="xla_cpu").fit(task, own([torch.ones(2 + rank_and_world()[0], 2)]))


@pytest.mark.xla
@pytest.mark.slow
def test_xla_hosts_refuse_to_gather_batches_that_they_run_one_by_one():
    on_ranks(2, gather_on_xla_hosts)


class Scripted(xt.Task):
    """Its loss is `function(self, hidden)`. A batch of zeros has weight 0."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.unused, self.function = nn.Linear(2, 2), nn.Linear(2, 2), function

    def step(self, x):
        return xt.Out(self.function(self, self.net(x)).square().mean(), weight=x.any().int())

    def optimizers(self, make):
        return torch.optim.SGD(self.parameters(), lr=0.01, weight_decay=0.1)


def centred(task, hidden):
    mean = hidden.detach().mean()
    dist.all_reduce(mean)
    return hidden - mean


def broadcasts(task, hidden):
    return hidden * task.run.broadcast(1)


def started_only(task, hidden):
    task.pending = dist.all_reduce(torch.ones(1), async_op=True)
    return hidden


def late_on_rank_zero(task, hidden):
    task.calls = getattr(task, "calls", 0) + 1
    return task.run.gather(hidden) if task.calls == 11 and task.run.rank == 0 else hidden


def leave_out_own_collectives(case):
    rank, _ = rank_and_world()
    ones, zeros = torch.ones(2, 2), torch.zeros(2, 2)
    both_ways = lambda task, hidden: differentiable.all_reduce(hidden)  # noqa: E731
    function, batches, method, settings = {
        "no batch from the start": (centred, [ones] * (1 - rank), "fit", {"parallel": "fsdp"}),
        "no batch to evaluate": (centred, [ones] * (11 - rank), "evaluate", {}),
        "weight 0": (both_ways, [zeros if rank else ones, ones], "fit", {"accumulate_grad_batches": 2}),
        "broadcast": (broadcasts, [ones] * (1 - rank), "fit", {}),
        "not blocking": (started_only, [ones] * (1 - rank), "fit", {}),
        "late gather": (late_on_rank_zero, [ones] * 12, "fit", {}),
        "late gather to evaluate": (late_on_rank_zero, [ones] * 11, "evaluate", {}),
    }[case]
    task = Scripted(function)
    before = copy.deepcopy(task.state_dict())
    with pytest.raises(xt.ConfigError, match=r"collective.*run\.gather"):
        getattr(engine(**settings), method)(task, own(batches))
    assert settings.get("parallel") or "late" in case or largest_gap(task.state_dict(), before) == 0


@pytest.mark.slow
def test_a_collective_is_refused_where_a_rank_leaves_it_out():
    cases = ["no batch from the start", "no batch to evaluate", "weight 0", "broadcast", "not blocking"]
    cases += ["late gather", "late gather to evaluate"]
    # They mostly wait, so they run side by side.
    for case, ranks in {case: Ranks(2, leave_out_own_collectives, case) for case in cases}.items():
        assert ranks.outcomes(50) == [None, None] and ranks.exit_codes == [0, 0], case


def leave_out_late_collectives(case):
    """Each rank leaves out as many as the other, so that they would pair up, wrongly, if a rank could run ahead."""
    rank, _ = rank_and_world()
    function, method, settings = {
        "evaluation": (centred, "evaluate", {}),
        "broadcast": (broadcasts, "evaluate", {}),
        "not blocking": (started_only, "fit", {}),
        "not blocking, sharded": (started_only, "fit", {"parallel": "fsdp"}),
        "not blocking, in evaluation": (started_only, "evaluate", {}),
        "micro-batches": (centred, "fit", {"accumulate_grad_batches": 2}),
        "micro-batches, broadcast": (broadcasts, "fit", {"accumulate_grad_batches": 2}),
        "micro-batches, weights on the device": (centred, "fit", {"accumulate_grad_batches": 2}),
    }[case]
    first = 10 * settings.get("accumulate_grad_batches", 1)
    if "device" in case:
        xt.accel.Cpu.keep = lambda self, value: value.detach().clone()

    class ReturnsEarly(Scripted):
        calls = 0

        def step(self, x):
            self.calls += 1
            if not x.any():
                return xt.Out(self.net(x).sum() * 0, weight=torch.tensor(0))
            hidden = self.net(x)
            return (function(self, hidden) if self.calls > first else hidden).square().mean()

    task = ReturnsEarly(None)
    with pytest.raises(xt.ConfigError, match=r"collective.*run\.gather"):
        batches = [torch.ones(2, 2) * (index != first + rank) for index in range(first + 4)]
        getattr(engine(**settings), method)(task, own(batches))
    assert task.calls == first + first // 10


@pytest.mark.slow
def test_a_collective_that_begins_in_mid_run_is_refused_in_the_step_that_leaves_it_out():
    cases = ["evaluation", "broadcast", "not blocking", "not blocking, sharded", "not blocking, in evaluation"]
    cases += ["micro-batches", "micro-batches, broadcast", "micro-batches, weights on the device"]
    for case, ranks in {case: Ranks(2, leave_out_late_collectives, case) for case in cases}.items():
        assert ranks.outcomes(50) == [None, None] and ranks.exit_codes == [0, 0], case


def differentiate_late_collective():
    rank, _ = rank_and_world()
    xt.accel.Cpu.keep = lambda self, value: value.detach().clone()  # As on a GPU, a weight stays a tensor.

    class Late(Scripted):
        def step(self, x):
            if self.run.step < 10:
                return self.net.bias.sum() * 0
            return xt.Out(differentiable.all_reduce(self.net.bias * 1).sum(), weight=torch.tensor(1 - rank))

        def optimizers(self, make):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    with pytest.raises(xt.ConfigError, match=r"collective.*run\.gather"):
        engine().fit(Late(None), own([torch.ones(2, 2)] * 11))


@pytest.mark.slow
def test_a_late_collective_with_gradients_is_refused_for_a_weight_of_zero_on_the_device():
    on_ranks(2, differentiate_late_collective)


def exchange_seeded_rows():
    Launch.detect(60).join("gloo")
    rank, world = rank_and_world()
    comm, reports = GlooCommunicator([range(world)], rank, 60, str), []
    exchange = StepExchange(comm, lambda: [rank], reports.append)
    for seed in range(30):
        chance = random.Random(seed)
        extremes = [-(2**63), 2**63 - 1, -1, 0, 2**15, 2**24 + 1]
        rows = [[chance.choice([*extremes, chance.getrandbits(63)]) for _ in range(8)] for _ in range(world)]
        wait = exchange.defer(rows[rank])
        if seed % 3 == 0:
            bucket = torch.full((exchange.bucket_elements,), torch.nan)
            exchange.write(bucket)
            dist.all_reduce(bucket)
            exchange.read(bucket)
        elif seed % 3 == 1:
            exchange.start()()
        assert wait() == rows
    assert reports == [[[each] for each in range(world)]] * 20


@pytest.mark.slow
def test_counts_arrive_whole_in_a_bucket_beside_a_step_and_without_one():
    on_ranks(3, exchange_seeded_rows)


def communicate_unevenly():
    rank, world = rank_and_world()
    ones = torch.ones(2, 2)

    def sends_to_rank_zero(task, hidden):
        for source in range(1, world) if rank == 0 else ():
            dist.recv(torch.empty(1), source)
        if rank:
            dist.send(torch.ones(1), 0)
        time.sleep(2 * (rank == task.run.step == 0))
        return hidden

    assert engine().fit(Scripted(sends_to_rank_zero), own([ones] * 2)).steps == 2

    # As in a checkpoint of the user's own, one rank's thread waits for the others' through a slow, uneven step.
    thread = threading.Thread(target=dist.barrier, args=(dist.new_group(),))

    def starts_thread(task, hidden):
        thread.start()
        time.sleep(2)
        return hidden

    assert engine().fit(Scripted(starts_thread), own([ones] * (rank == 0))).steps == 1
    if rank:
        thread.start()
    thread.join()


@pytest.mark.slow
def test_a_slow_rank_with_sends_or_background_collectives_is_no_deadlock():
    on_ranks(3, communicate_unevenly)


def try_other_uses():
    rank, _ = rank_and_world()
    ones = torch.ones(2, 2)

    def gathers_late(task, hidden):
        task.run.gather(task.unused(hidden))
        return task.run.gather(hidden) if task.run.step >= 10 else hidden

    # Its own collective works while all ranks join it, even with a batch of weight 0.
    assert engine().fit(Scripted(centred), own([ones, ones * rank])).steps == 2
    batches = [(torch.eye(6)[[rank + 1] * (rank + 1)],)] * (2 - rank)
    for parallel in ("replicate", "fsdp"):
        task = Scripted(gathers_late)
        before = task.unused.weight.detach().clone()
        assert engine(parallel=parallel).fit(task, own([ones] * (12 - rank))).steps == 12
        xt.Fsdp.gather(task)
        assert torch.equal(task.unused.weight, before)
        outputs = list(engine(parallel=parallel).predict(Towers(), own(batches)))
        assert [each.tolist() for each in outputs] == [[1, 2, 2], [1]][: 2 - rank]
    refusals = {
        "only the first dimension": lambda task, hidden: task.run.gather(hidden[:, : rank + 1]),
        "engine.recompute": lambda task, hidden: checkpoint(
            lambda x: task.run.gather(x).tanh(), hidden, use_reentrant=False
        ),
        "gradient penalty": lambda task, hidden: torch.autograd.grad(task.run.gather(hidden).sum(), hidden)[0],
    }
    for message, function in refusals.items():
        with pytest.raises(xt.ConfigError, match=message):
            engine().fit(Scripted(function), own([ones]))


@pytest.mark.slow
def test_late_and_unused_gathers_predictions_and_refusals():
    on_ranks(2, try_other_uses)


class GathersInBlock(nn.Linear):
    def forward(self, x, gather):
        return gather(super().forward(x))


def gather_late_in_a_block():
    rank, _ = rank_and_world()

    def fit(callers):
        def function(task, hidden):
            is_due = task.run.step >= 10 and rank in callers
            return task.blocks[1](hidden, task.run.gather if is_due else torch.clone)

        task = Scripted(function)
        task.blocks = nn.ModuleList(GathersInBlock(2, 2) for _ in range(2))
        return engine(parallel="fsdp").fit(task, own([torch.ones(2, 2)] * 12))

    assert fit(callers=(0, 1)).steps == 12
    with pytest.raises(xt.errors.PeerError if rank else xt.ConfigError, match="another process"):
        fit(callers=(0,))


@pytest.mark.slow
def test_a_late_gather_in_a_sharded_block_needs_all_ranks():
    on_ranks(2, gather_late_in_a_block)


def generate_on_rank_zero():
    class Generates(xt.Callback):
        def on_step_end(self, run):
            if run.rank == 0:
                run.task.net(torch.ones(1, 2))

    with pytest.raises(xt.errors.PeerError) as raised:
        fit = engine(parallel="fsdp", timeout="30m", callbacks=[Generates()]).fit
        fit(Scripted(lambda task, hidden: hidden), own([torch.ones(2, 2)] * 3))
    return str(raised.value)


@pytest.mark.slow
def test_a_sharded_task_that_one_rank_calls_fails_long_before_the_timeout():
    assert "not on rank 0 alone" in on_ranks(2, generate_on_rank_zero)[0]


def test_on_one_process_a_gather_is_its_argument():
    def check(task, hidden):
        rows, offset = task.run.gather(hidden, return_offset=True)
        assert rows is hidden is task.run.gather(hidden) and offset == 0
        with pytest.raises(xt.ConfigError, match="without dimensions"):
            task.run.gather(hidden.sum())
        return rows

    task = Scripted(check)
    assert engine().fit(task, [torch.ones(2, 2)]).steps == 1
    assert task.step(torch.ones(2, 2)).weight == 1


class InBatchNegatives(xt.Task):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Linear(6, 6).double()

    def step(self, rows):
        keys, offset = self.run.gather(rows, return_offset=True)
        return F.cross_entropy(self.net(rows) @ keys.T, offset + torch.arange(len(rows)))


def contrast(folder, batch_size, steps):
    rows, task = torch.randn(64, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0)), InBatchNegatives()
    run = engine(max_steps=steps, global_batch_size=8, run_dir=folder, val_check_interval=2)
    result = run.fit(task, DataLoader(rows, batch_size), val=DataLoader(rows, 4), resume="auto")
    return task.net.weight.detach(), result


@pytest.mark.slow
def test_a_resume_on_other_processes_keeps_the_gathered_rows_or_is_refused(tmp_path):
    on_ranks(2, contrast, tmp_path / "run", 4, 2)
    with pytest.raises(xt.ConfigError, match=r"was 8 rows and is now 4 rows.*set the batch size to 8"):
        contrast(tmp_path / "run", 4, 6)
    (weight, result), (unbroken, _) = contrast(tmp_path / "run", 8, 6), contrast(tmp_path / "unbroken", 8, 6)
    torch.testing.assert_close(weight, unbroken, rtol=0, atol=1e-9)
    assert result.warnings == []
    assert "was 8 rows and is now 2 rows" in contrast(tmp_path / "run", 2, 8)[1].warnings[0]
