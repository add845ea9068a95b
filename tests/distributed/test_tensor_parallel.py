"""`parallel.tensor` on real processes, against one plain process and against the unbroken run."""

import functools
import itertools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import xltrain as xt
from tests.distributed import models
from tests.distributed.models import UNEQUAL, Deep, Phased, Routed, Tied, Toggling, place, whole
from tests.distributed.split_models import CLIP, MODELS, Language, batches, fit, plain_loop
from tests.ranks import on_ranks
from tests.support import SGD, At, assert_same, engine
from xltrain.callbacks import EMA, GradientNorms
from xltrain.optim import Muon

pytestmark = pytest.mark.slow
MLP = {"up": "colwise", "down": "rowwise"}


def split(tensor=2, per_step=2, **layout):
    """The settings under which a step has that many batches."""
    data_ranks = place()[1] // tensor
    return {"parallel": xt.Fsdp(tensor=tensor, **layout), "accumulate_grad_batches": per_step // data_ranks}


def in_turn(*checks):
    """Checks of Hugging Face models share their processes, as each process takes seconds to import the library."""
    for check in checks:
        check()


def beside_a_plain_loop():
    for config in MODELS.values():
        expected, norm = plain_loop(Language(**config), batches())
        task = Language(**config)
        found, result = fit(task, batches(), log_every_n_steps=1, **split())
        assert norm > CLIP and result.metrics["train/grad_norm"] == pytest.approx(norm, rel=1e-5)
        assert_same(found, expected, 1e-5)
        head, embedding = task.lm.lm_head.weight, task.lm.model.embed_tokens.weight
        assert (head is embedding) == config.get("tie_word_embeddings", False)
        query = task.lm.model.layers[0].self_attn.q_proj.weight
        assert query.to_local().numel() * place()[1] == query.numel()


def lora_and_an_embedding_with_its_own_forward():
    import peft

    def lora():
        task = Language("Qwen3")
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj", "down_proj"], init_lora_weights=False)
        task.lm = peft.get_peft_model(task.lm, config)
        return task

    for build in (lora, functools.partial(Language, "Gemma3Text", tie_word_embeddings=True)):
        assert_same(fit(build(), batches(), **split())[0], plain_loop(build(), batches())[0], 1e-5)


def test_lora_and_an_embedding_with_its_own_forward():
    pytest.importorskip("peft")
    on_ranks(2, lora_and_an_embedding_with_its_own_forward)


def with_dropout(folder):
    def draw_on_one_rank(run):
        if run.rank % 2:
            torch.rand(3)

    def train(name, steps):
        task = Language("Qwen3", dropout=0.2, attention_dropout=0.2)
        callbacks = [EMA(0.5), At((1, 2, 3), draw_on_one_rank)]
        settings = {"run_dir": folder / name, "max_steps": steps, "callbacks": callbacks, **split()}
        weights, result = fit(task, batches(), batches(), "auto", **settings)
        return weights, result.metrics["val/loss"], task.lm.model.norm.weight.to_local().detach()

    expected, loss, own_copy = train("unbroken", 4)
    train("broken", 2)
    found, resumed_loss, _ = train("broken", 4)
    assert_same(found, expected)
    assert resumed_loss == loss
    assert not found["lm.lm_head.weight"].allclose(plain_loop(Language("Qwen3"), batches())[0]["lm.lm_head.weight"])
    copies = [None] * 4
    dist.all_gather_object(copies, own_copy)
    assert copies[0].equal(copies[1]) and copies[2].equal(copies[3])


def test_two_by_two_equals_one_process_and_with_dropout_replicas_stay_equal_and_resume_exactly(tmp_path):
    on_ranks(4, in_turn, beside_a_plain_loop, functools.partial(with_dropout, tmp_path))


class Small(Deep):
    """A language model with a tied head, whose sizes two devices divide unevenly."""

    tp_plan = {"last": "colwise_gather_output", "blocks.*.up": "colwise", "blocks.*.down": "rowwise"}

    def __init__(self):
        super().__init__(depth=1)
        torch.manual_seed(0)
        self.first, self.last = nn.Embedding(61, 5, padding_idx=40), nn.Linear(5, 61)
        self.blocks[0].up, self.blocks[0].down = nn.Linear(5, 7), nn.Linear(7, 5)
        self.last.weight = self.first.weight

    def step(self, batch):
        logits = self.last(self.blocks[0](self.first(batch[:, :-1])))
        return nn.functional.cross_entropy(logits.mT, batch[:, 1:])


def one_more_step(folder, first, layouts):
    for steps, layout in enumerate(layouts, first):
        settings = {"run_dir": folder, "max_steps": steps, "callbacks": [EMA(0.5)], **layout()}
        weights, _ = fit(Small(), batches([2] * 24), None, "auto", **settings)
    return weights


def replicate():
    return {"accumulate_grad_batches": 4 // place()[1]}


def test_a_checkpoint_resumes_under_any_other_layout(tmp_path):
    layout = functools.partial(functools.partial, split, per_step=4)
    on_ranks(4, one_more_step, tmp_path, 1, [layout(2), layout(1), layout(2, shards=1)])
    on_ranks(2, one_more_step, tmp_path, 4, [replicate, layout(2)])
    found = one_more_step(tmp_path, 6, [replicate])
    assert_same(found, plain_loop(Small(), batches([2] * 24), per_step=4)[0], 1e-5)


def beside_no_split(build, plan=MLP, tolerance=1e-5, tensor=2, **settings):
    """All processes train `build()` with and without tensor parallelism, on the same steps of four batches."""
    found = []
    for size in (tensor, 1):
        layout = split(size, per_step=4, plan=plan)
        own = {name: value() if name == "callbacks" else value for name, value in settings.items()}
        weights, result = fit(build(), UNEQUAL, UNEQUAL, **{"num_sanity_val_steps": 0, **layout, **own})
        found.append((weights, {name: value for name, value in result.metrics.items() if "perf/" not in name}))
    assert_same(found[0][0], found[1][0], tolerance)
    assert found[0][1] == pytest.approx(found[1][1], rel=10 * tolerance)


class Scaled(Deep):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.7))

    def step(self, batch):
        self.run.log("samples", xt.Sum(len(batch)))
        rows = self.run.gather(self(batch) * self.scale)
        return xt.Out(rows.square().mean(), metrics={"seen": xt.Sum(len(batch))})


class Touching(xt.Callback):
    def on_before_update(self, run):
        run.log("norm", torch.nn.utils.clip_grad_norm_(run.task.parameters(), 0.3).item())

    def on_update(self, run):
        for param in run.task.parameters():
            param.data = param.data * 0.99


def habits():
    for build in (Tied, Toggling, Phased):
        beside_no_split(build)
    beside_no_split(Routed, max_epochs=2)
    beside_no_split(Routed, recompute=True, callbacks=lambda: [EMA(0.5), GradientNorms(), Touching()])
    beside_no_split(Deep, {"up": "colwise_gather_output", "down": "rowwise_split_input"}, tensor=4)
    beside_no_split(Deep, optimizer=functools.partial(Muon, lr=0.02, eps=1e-3), tolerance=1e-4)
    beside_no_split(Deep, optimizer=functools.partial(SGD, momentum=0.9, fused=True))
    beside_no_split(Deep, optimizer=SGD, precision="bf16", tolerance=1e-2)


def test_uneven_ranks_optimizers_and_callbacks_are_as_without_it():
    on_ranks(4, habits)


def gathering():
    data_rank = place()[0] // 2
    task, seen = Scaled(), []
    callbacks = [At((1,), lambda run: seen.append((run.data_rank, run.data_world_size)))]
    found, result = fit(task, UNEQUAL[:6], callbacks=callbacks, **split(plan=MLP))
    assert seen == [(data_rank, 2)] and result.metrics["train/seen"] == result.metrics["samples"] == 23
    plain = Scaled()
    plain.step = lambda batch: (plain(batch) * plain.scale).square().mean()
    assert_same(found, plain_loop(plain, UNEQUAL[:6])[0], 1e-5)
    task.predict_step = lambda batch: batch + 0 * task(batch)[:, 0]
    first = list(itertools.islice(engine(timeout="30s", **split(plan=MLP)).predict(task, UNEQUAL), 1))
    assert len(first) == 1 - place()[0] % 2  # The others of a group stop with its first.
    return [int(row) for rows in engine(**split(plan=MLP)).predict(task, UNEQUAL) for row in rows]


def test_each_sample_counts_once_in_gathers_sums_and_predictions():
    by_rank = on_ranks(4, gathering)
    assert sorted(by_rank[0] + by_rank[2]) == list(range(29)) and by_rank[1] == by_rank[3] == []


class Counting(xt.Callback):
    def __init__(self):
        import torchmetrics

        self.rows = torchmetrics.SumMetric()

    def on_batch_end(self, run, batch, out):
        self.rows.update(len(batch))

    def on_eval_end(self, run, metrics):
        self.total = int(self.rows.compute())


class Computing(Deep):
    def __init__(self):
        super().__init__(depth=1)
        self.rows = Counting().rows

    def eval_step(self, batch):
        self.rows.update(len(batch))
        return self.step(batch)

    def finalize(self, metrics):
        return {"rows": self.rows.compute()}


def computing():
    callback = Counting()
    metrics = engine(callbacks=[callback], **split(plan=MLP)).evaluate(Computing(), UNEQUAL)
    return metrics["test/rows"], callback.total


def test_a_torchmetric_that_the_user_computes_has_each_sample_once():
    pytest.importorskip("torchmetrics")
    assert on_ranks(2, computing) == [(29, 29)] * 2


class LateCopies(xt.Callback):
    """Has no state before its first step, and then copies of the weights, by name and in a list."""

    state = None

    def on_step_end(self, run):
        copies = {name: param.detach().clone() for name, param in run.task.named_parameters()}
        self.state = self.state or {"named": copies, "listed": [each.clone() for each in copies.values()]}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def with_hidden(features, **options):
    task = Deep(depth=1, **options)
    torch.manual_seed(0)
    task.blocks[0].up, task.blocks[0].down = nn.Linear(5, features), nn.Linear(features, 5)
    return task


def late_state_is_sharded_as_its_parameter(folder):
    first, resumed = LateCopies(), LateCopies()
    for steps, callback in enumerate((first, resumed), 1):
        fit(
            with_hidden(5),
            UNEQUAL,
            None,
            "auto",
            run_dir=folder,
            max_steps=steps,
            callbacks=[callback],
            **split(plan=MLP),
        )
    before, after = ([*each.state["named"].values(), *each.state["listed"]] for each in (first, resumed))
    assert all(one.to_local().equal(other.to_local()) for one, other in zip(before, after, strict=True))


def dropout_in_an_uneven_region_and_after_it():
    task = with_hidden(7, dropout=0.5)
    task.last = nn.Sequential(nn.Dropout(0.5), task.last)
    fit(task, UNEQUAL, recompute=True, **split(plan=MLP))  # It compares the ranks' losses.
    torch.compile = functools.partial(torch.compile, backend="eager")
    fit(task, UNEQUAL, compile=True, **split(plan=MLP))


def a_layers_own_forward_is_called():
    def build():
        task = Deep(depth=1)
        forward = task.blocks[0].up.forward
        task.blocks[0].up.forward = lambda x: 2 * forward(x)
        return task

    assert_same(fit(build(), UNEQUAL, **split(plan=MLP))[0], plain_loop(build(), UNEQUAL)[0], 1e-5)


@pytest.mark.parametrize("check", [dropout_in_an_uneven_region_and_after_it, a_layers_own_forward_is_called])
def test_unusual_layers(check):
    on_ranks(2, check)


def test_a_callbacks_late_state_resumes_sharded_as_its_parameter(tmp_path):
    on_ranks(2, late_state_is_sharded_as_its_parameter, tmp_path)


def generate_and_gather_after_the_run():
    task, plain, prompt = Language(), Language(), batches()[0]
    fit(task, batches(), **split())
    plain.load_state_dict(whole(task))
    torch.manual_seed(place()[0])
    sampled = task.lm.generate(prompt, max_new_tokens=4, min_new_tokens=4, do_sample=True)
    torch.manual_seed(0)
    assert sampled.equal(plain.lm.generate(prompt, max_new_tokens=4, min_new_tokens=4, do_sample=True))
    with pytest.raises(xt.ConfigError, match="different inputs to lm.model.embed_tokens"):
        task.lm(prompt + place()[0])
    xt.Fsdp.gather(task)
    assert task.lm(prompt).logits.equal(plain.lm(prompt).logits)


def compiled_blocks_share_one_graph():
    graphs, aot_eager = [], torch._dynamo.lookup_backend("aot_eager")
    backend = lambda graph, inputs: graphs.append(graph) or aot_eager(graph, inputs)  # noqa: E731
    torch.compile = functools.partial(torch.compile, backend=backend)
    data = batches([2] * 6)
    found, _ = fit(Language("Qwen3", use_cache=False), data, compile=True, **split())
    assert_same(found, plain_loop(Language("Qwen3"), data)[0], 1e-5)
    assert len(graphs) == 1


def a_block_has_two_all_reduces_in_each_pass_and_the_embedding_and_the_head_one():
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        fit(Language(), batches([3]), **split())
    assert [call.args[0].shape for call in all_reduce.call_args_list].count((3, 12, 32)) == 2 * 4 + 2


def test_llama_and_qwen3_on_two_processes():
    on_ranks(
        2,
        in_turn,
        beside_a_plain_loop,
        generate_and_gather_after_the_run,
        a_block_has_two_all_reduces_in_each_pass_and_the_embedding_and_the_head_one,
        compiled_blocks_share_one_graph,
    )


def random_plans():
    draw = random.Random(0)
    for _ in range(6):
        plan = {"first": "colwise_gather_output"}
        for index in range(3):
            pair = draw.choice([("colwise", "rowwise"), ("colwise_gather_output", "rowwise_split_input"), ()])
            plan.update(zip((f"blocks.{index}.up", f"blocks.{index}.down"), pair, strict=False))
        build = functools.partial(Deep, draw.choice([5, 6, 8, 9]), seed=draw.randrange(99))
        found, _ = fit(build(), UNEQUAL, **split(3, plan=plan, blocks=draw.choice(["auto", []])))
        assert_same(found, plain_loop(build(), UNEQUAL)[0], 1e-5)


def test_random_plans_and_widths_on_three_ranks_equal_a_plain_loop():
    on_ranks(3, random_plans)


class Odd(models.Block):
    def __init__(self, between):
        super().__init__(4)
        self.between, self.gain = between, nn.Linear(1, 1)

    def forward(self, x):
        return self.down(self.between(self, self.up(x)))


def odd(between):
    task = Deep(4, depth=0)
    task.blocks.append(Odd(between))
    return task


class Reading(Deep):
    def step(self, batch):
        return super().step(batch) + nn.functional.linear(torch.ones(3), self.first.weight).sum()


class ByRank(Deep):
    def step(self, batch):
        return super().step(batch + self.run.rank)


class OtherLoss(Deep):
    def step(self, batch):
        return super().step(batch) * (1 + self.run.rank)


class Reducing(Deep):
    def step(self, batch):
        dist.all_reduce(torch.ones(1))
        return super().step(batch)


class Penalized(Deep):
    """The penalty is too small for the ranks' losses to be told apart."""

    def __init__(self):
        super().__init__()
        self.blocks[0].up.register_forward_hook(lambda _, __, out: vars(self).update(hidden=out))

    def step(self, batch):
        return super().step(batch) + 1e-6 * self.hidden.square().mean()


class Gated(models.Block):
    def forward(self, x):
        return self.down(self.up(x) * x.mean(-1, keepdim=True))


def gated():
    """All before the gate is split, so no whole parameter shows that the gate gets a share of its gradient."""
    task = Deep(depth=1)
    task.blocks[0].__class__ = Gated
    return task


def gained(block, x):
    return block.gain(x[..., None])[..., 0]


def refusals():
    summed = {**MLP, "gain": "replicated_with_grad_allreduce"}
    cases = {
        "does not fit blocks.0.*input of blocks.0.down comes": (odd(lambda _, x: x.softmax(-1)), MLP),
        "does not fit blocks.0.*raises RuntimeError": (odd(lambda _, x: x.view(len(x), 8)), MLP),
        "blocks.0.gain.(weight|bias) acts on the split features": (odd(gained), MLP),
        "whole output acts on the split features": (gated(), {**MLP, "first": "colwise_gather_output"}),
        "as a penalty on activations": (Penalized(), MLP),
        "works on whole features": (odd(lambda block, x: x + 0 * block.gain(torch.ones(1))), summed),
        "give a parallel.plan without that layer": (Reading(), {"first": "colwise_gather_output"}),
        "different inputs to blocks.0.up": (ByRank(), MLP),
        "different losses": (OtherLoss(), MLP),
        "would count more than once": (Reducing(), MLP),
    }
    for message, (task, plan) in cases.items():
        with pytest.raises(xt.ConfigError, match=message):
            fit(task, UNEQUAL, **split(plan=plan))
    with pytest.raises(xt.DataError, match="Ranks 0 and 1 split the same layers.*rank // 2 of world_size // 2"):
        fit(Deep(), models.own(UNEQUAL), **split(plan=MLP))
    torch.manual_seed(0)
    task = odd(gained)
    plain = odd(gained)
    plain.load_state_dict(task.state_dict())
    assert_same(fit(task, UNEQUAL, **split(plan=summed))[0], plain_loop(plain, UNEQUAL)[0], 1e-5)


def test_what_would_train_wrongly_is_refused_with_its_cause():
    on_ranks(2, refusals)
