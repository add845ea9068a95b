import functools
import shutil

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau, StepLR

import xltrain as xt
from tests.support import SGD, At, Net, Replay, assert_same, batches, engine, features, logged, plain_loop, weights

ADAMW = functools.partial(torch.optim.AdamW, lr=1e-3)


def test_a_plain_loop_gives_the_very_same_weights_under_dropout():
    data, optimizer = batches(range(40), 8), functools.partial(SGD, momentum=0.9)
    task = Net(dropout=0.3)
    engine(optimizer=optimizer, max_epochs=3, seed=5).fit(task, data, data)
    torch.manual_seed(5)
    assert_same(task, plain_loop(data * 3, optimizer, task=Net(dropout=0.3)))


def test_a_plain_loop_gives_the_same_weights_with_adamw_clipping_and_a_schedule(accel):
    data, task = batches(range(45), 8), Net()
    schedule = functools.partial(OneCycleLR, max_lr=0.02)
    engine(accel=accel, max_epochs=3, gradient_clip_val=0.3, scheduler=schedule).fit(task, data)
    assert_same(task, plain_loop(data * 3, ADAMW, 0.3, functools.partial(schedule, total_steps=18)), 1e-5)


def test_a_window_gives_the_gradient_of_one_big_batch(accel):
    data, task = list(torch.arange(55).split([2, 30, 7, 11, 5])), Net()
    result = engine(accel=accel, optimizer=SGD, max_epochs=2, accumulate_grad_batches=3).fit(task, Replay(data))
    assert result.steps == 4
    assert_same(task, plain_loop([data[:3], data[3:]] * 2), 1e-6)


class Masked(Net):
    """Only ids that are not negative count, as with tokens and padding."""

    def __init__(self, divide_by_zero):
        super().__init__()
        self.least = 0 if divide_by_zero else 1

    def step(self, batch):
        (x, y), mask = features(batch), batch >= 0
        errors = (self.net(x) - y).square().squeeze(1) * mask
        return xt.Out(errors.sum() / mask.sum().clamp(min=self.least), weight=mask.sum())


@pytest.mark.parametrize("window", [1, 3])
def test_weights_count_items_and_zero_adds_nothing(accel, window):
    data = [torch.tensor(ids) for ids in ([1, 2, -1, -1], [-1, -1, -1, -1], [3, 4, 5, -1])]
    task = Masked(divide_by_zero=accel == "cpu")
    result = engine(accel=accel, optimizer=SGD, max_epochs=1, accumulate_grad_batches=window).fit(task, data)
    steps = [torch.tensor([1, 2]), torch.tensor([3, 4, 5])]
    assert_same(task, plain_loop([steps] if window == 3 else steps), 1e-6)
    if window == 3:
        assert result.metrics["train/loss"] == pytest.approx(Net().loss(torch.cat(steps)).item())


def test_metrics_are_weighted_and_cover_the_steps_since_the_last_log(accel, tmp_path):
    class Measures(Net):
        def step(self, batch):
            ids = batch.float()
            metrics = {"id": ids.mean(), "top": xt.Mean(ids.max(), 1), "count": xt.Sum(len(batch))}
            self.run.log("noted", ids.min())
            return xt.Out(self.loss(batch), metrics=metrics)

    data = list(torch.arange(16).split([1, 7, 1, 7]))
    engine(accel=accel, max_epochs=1, log_every_n_steps=2, run_dir=tmp_path).fit(Measures(), data)
    rows = [[row[key] for key in ("step", "train/id", "train/top", "train/count", "noted")] for row in logged(tmp_path)]
    assert rows == [pytest.approx([2, 3.5, 3.5, 8, 0.5]), pytest.approx([4, 11.5, 11.5, 8, 8.5])]


def test_gradients_are_final_before_the_update():
    norms = []

    class Look(xt.Callback):
        def on_before_update(self, run):
            norms.append(nn.utils.get_total_norm([each.grad for each in run.task.parameters()]).item())

    engine(max_epochs=1, gradient_clip_val=0.01, accumulate_grad_batches=2, callbacks=[Look()]).fit(
        Net(), batches(range(8), 2)
    )
    assert norms == pytest.approx([0.01, 0.01], rel=1e-3)


def test_schedules_advance_by_epoch_and_on_a_plateau():
    class Flat(Net):
        def eval_step(self, batch):
            return torch.tensor(1.0)

    def rates(schedule):
        seen = []
        watch = At(range(99), lambda run: seen.append(run.optimizers[0].param_groups[0]["lr"]))
        engine(optimizer=SGD, scheduler=schedule, max_epochs=3, callbacks=[watch]).fit(
            Flat(), batches([1, 2]), batches([1])
        )
        return seen

    halve = functools.partial(StepLR, step_size=1, gamma=0.5)
    assert rates(xt.Schedule(halve, "epoch")) == [0.1, 0.1, 0.05, 0.05, 0.025, 0.025]
    plateau = functools.partial(ReduceLROnPlateau, factor=0.5, patience=0)
    assert rates(xt.Schedule(plateau, "eval")) == [0.1, 0.1, 0.1, 0.1, 0.05, 0.05]
    with pytest.raises(xt.ConfigError, match='interval="eval"'):
        rates(plateau)


def test_make_builds_the_configured_optimizer_with_changes():
    class Groups(Net):
        def optimizers(self, make):
            return make(
                [{"params": self.net[0].parameters(), "lr": 0.0}, {"params": self.net[-1].parameters()}], momentum=0.5
            )

    task = Groups()
    engine(optimizer=SGD, max_epochs=1).fit(task, batches(range(4)))
    assert [(group["lr"], group["momentum"]) for group in task.run.optimizers[0].param_groups] == [
        (0.0, 0.5),
        (0.1, 0.5),
    ]
    assert_same(weights(task.net[0]), weights(Net().net[0]))


class TwoPlayers(Net):
    """Each phase's loss depends on the other's parameters too."""

    def __init__(self):
        super().__init__()
        self.critic = Net(width=5).net

    def first(self, ids):
        x, y = features(ids)
        return (self.critic(x) * self.net(x) - y).square().mean()

    def second(self, ids):
        x, _ = features(ids)
        return (self.critic(x + self.net(x)) - 1).square().mean()

    def optimizers(self, make):
        return [
            xt.Phase("critic", make(self.critic.parameters()), self.first),
            xt.Phase("maker", make(self.net.parameters(), lr=0.05), self.second, every=2),
        ]


def two_players_by_hand(windows, clip):
    task = TwoPlayers()
    players = [(task.critic, task.first, 0.1, 1), (task.net, task.second, 0.05, 2)]
    for step, window in enumerate(windows, start=1):
        for module, loss, rate, every in players:
            if step % every == 0:
                task.zero_grad()
                loss(torch.cat(window)).backward()
                nn.utils.clip_grad_norm_(module.parameters(), clip)
                torch.optim.SGD(module.parameters(), rate).step()
    return task


def test_phases_take_turns_on_their_own_parameters(accel):
    data, task = list(torch.arange(32).split([3, 5] * 4)), TwoPlayers()
    result = engine(accel=accel, optimizer=SGD, max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=0.2).fit(
        task, data
    )
    assert_same(task, two_players_by_hand([data[at : at + 2] for at in range(0, 8, 2)], 0.2), 1e-6)
    assert {"train/critic/loss", "train/maker/loss"} <= result.metrics.keys()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_trains_close_to_full(accel, precision):
    if accel == "xla_cpu" and precision == "fp16":
        with pytest.raises(xt.ConfigError, match="precision=bf16"):
            engine(accel=accel, precision=precision)
        return
    kinds = set()

    class Half(Net):
        def step(self, batch):
            x, y = features(batch)
            out = self.net(x)
            kinds.add(out.dtype)
            return xt.Out((out.float() - y).square().mean() / 8, weight=100_000 * len(batch))

    data, task = batches(range(32), 8), Half()
    engine(accel=accel, optimizer=SGD, precision=precision, max_epochs=3, accumulate_grad_batches=2).fit(task, data)
    assert kinds == {torch.bfloat16 if precision == "bf16" else torch.float16}
    expected = plain_loop([data[:2], data[2:]] * 3, functools.partial(SGD, lr=0.1 / 8))
    assert_same(task, expected, 1e-3)
    assert (weights(task)["net.3.bias"] - weights(Net())["net.3.bias"]).abs() > 5e-3


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
def test_a_compiled_step_equals_the_plain_loop():
    class Tells(Net):
        def step(self, batch):
            return xt.Out(self.loss(batch), metrics={"compiled": float(torch.compiler.is_compiling())})

    data, task = batches(range(32), 8), Tells()
    result = engine(optimizer=SGD, max_epochs=2, accumulate_grad_batches=2, compile=True).fit(task, data)
    assert result.metrics["train/compiled"] == 1
    assert_same(task, plain_loop([data[:2], data[2:]] * 2), 1e-5)


def test_sparse_gradients_accumulate_and_clip():
    class Table(xt.Task):
        def __init__(self, sparse):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(torch.ones(6, 2), freeze=False, sparse=sparse)

        def step(self, batch):
            return self.table(batch).square().mean()

    tasks = [Table(True), Table(False)]
    for task in tasks:
        engine(optimizer=SGD, max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=0.1).fit(
            task, batches([1, 1, 2, 3, 1], 2)
        )
    assert_same(*tasks, 1e-6)


def test_a_chosen_optimizer_implementation_is_left_alone():
    for optimizer, fused in ((ADAMW, True), (functools.partial(ADAMW, foreach=False), None)):
        task = Net()
        engine(optimizer=optimizer, max_steps=1).fit(task, batches([1]))
        assert task.run.optimizers[0].param_groups[0]["fused"] is fused


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda loss: None, "needs a tensor"),
        (lambda loss: loss.item(), "needs a tensor"),
        (lambda loss: {"loss": loss}, "is a dict.*Out"),
        (lambda loss: loss.expand(3), r"shape \[3\].*mean"),
        (lambda loss: xt.Out(loss, weight=-1), "0 or more"),
        (lambda loss: xt.Out(loss, metrics={"many": torch.ones(2)}), "train/many has shape"),
    ],
)
def test_a_wrong_result_of_step_is_explained(result, message):
    class Wrong(Net):
        def step(self, batch):
            return result(self.loss(batch))

    with pytest.raises(xt.ConfigError, match=message):
        engine(max_steps=1).fit(Wrong(), batches([1]))


def test_an_optimizers_hooks_are_called():
    calls = []
    hook = At(1, lambda run: run.optimizers[0].register_step_post_hook(lambda *args: calls.append(run.step)))
    engine(max_epochs=1, callbacks=[hook]).fit(Net(), batches(range(3)))
    assert calls == [1, 2]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_the_fused_adams_equal_the_plain_ones_whatever_their_settings(accel, kind):
    def optimizer(params):
        first, *rest = params
        groups = [{"params": [first], "maximize": True, "betas": (0.5, 0.9)}, {"params": rest, "weight_decay": 0.3}]
        return kind(groups, lr=0.02, eps=1e-4, weight_decay=0)

    def halve(run):
        run.task.net[0].weight.data[0].mul_(0.5)

    data, task, expected = batches(range(48), 8), Net(), Net()
    engine(accel=accel, optimizer=optimizer, max_epochs=1, callbacks=[At(3, halve)]).fit(task, data)
    kept = optimizer(expected.parameters())
    plain_loop(data[:3], lambda params: kept, task=expected).net[0].weight.data[0].mul_(0.5)
    assert_same(task, plain_loop(data[3:], lambda params: kept, task=expected), 1e-5)


def test_a_backward_function_may_change_its_gradient_in_place():
    class Halves(torch.autograd.Function):
        @staticmethod
        def forward(context, loss):
            return loss.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient.mul_(0.5)

    class Halved(Net):
        def loss(self, ids):
            return Halves.apply(super().loss(ids))

    task, data = Halved(), batches(range(12), 4)
    engine(optimizer=SGD, max_epochs=1).fit(task, data)
    assert_same(task, plain_loop(data, task=Halved()))
