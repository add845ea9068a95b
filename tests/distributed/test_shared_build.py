"""The build under `parallel=fsdp` on several processes: the task of a plain build, from one copy for each host."""

import contextlib
import copy
import os
import signal
import socket
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import xltrain as xt
from tests.ranks import Failed, Ranks, on_ranks
from xltrain._utils.console import logger
from xltrain.app import main
from xltrain.app.config.schema import Config, ParallelConfig
from xltrain.app.run.build import build_model
from xltrain.distributed import model_init

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="shares files through /proc")]
WIDTH = 64
LAYER = WIDTH * WIDTH * 4
KEPT = {}
"""What the last build has left outside its task."""


class Model(xt.Task):
    """Three matrices, of which one is tied, and whatever `habits` adds."""

    def __init__(self, habits=()):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
        self.net[3].weight = self.net[0].weight
        self.net[0].weight.marked = True
        nn.init.trunc_normal_(self.net[2].weight, std=0.1)
        self.register_buffer("table", torch.randn(4), persistent=False)
        self.value = 0
        for habit in habits:
            self.act(habit, dist.get_rank() if dist.is_initialized() else 0)

    def act(self, habit, rank):
        if habit == "copies":
            self.reference = copy.deepcopy(self.net).requires_grad_(False)
        elif habit == "loads":
            self.net[1].load_state_dict(self.net[2].state_dict())
        elif habit == "normalizes":
            nn.utils.parametrizations.weight_norm(self.net[2])
            nn.utils.parametrizations.spectral_norm(self.net[1])
        elif habit == "compiles":
            self.net[2] = torch.compile(self.net[2], backend="eager")
        elif habit == "bf16":
            self.bfloat16()
        elif habit == "barrier":
            dist.barrier()
        elif habit == "groups":
            dist.new_group(backend="gloo")
        elif habit == "broadcasts":
            dist.broadcast(self.net[1].weight.data, 0, async_op=True).wait()
        elif habit == "reads":
            self.value = self.net[0].weight.sum().item()
        elif habit == "tries":
            with contextlib.suppress(RuntimeError):
                KEPT["sum"] = self.net[0].weight.sum().item()
        elif habit == "asks":
            self.value = 0 if self.net[0].weight.is_meta else 1
        elif habit == "saves":
            torch.save(self.state_dict(), f"{rank}.pt")
            KEPT["bytes"] = os.path.getsize(f"{rank}.pt")
        elif habit == "draws":
            KEPT["drawn"] = torch.randperm(100).tolist(), torch.empty(3).normal_().tolist()
        elif habit == "seeds":
            with torch.random.fork_rng():
                torch.manual_seed(rank)
                KEPT["drawn"] = torch.rand(()).item()
        elif habit == "generator":
            generator = torch.Generator().manual_seed(1)
            nn.init.trunc_normal_(self.net[1].weight, generator=generator)
            KEPT["drawn"] = torch.rand((), generator=generator).item()
        elif habit == "detaches":
            KEPT["first"] = self.net[0].weight.detach()[0, 0].clone()
        elif habit == "caches":
            KEPT.setdefault("first", self.net[0].weight.detach()[0, 0].clone())
        elif habit == "device":
            self.value = self.net[0].weight.device
        elif habit == "global device":
            KEPT["device"] = self.net[0].weight.device
        elif habit == f"fails on {rank}":
            raise ValueError("no such model")
        elif habit == f"killed on {rank}":
            os.kill(os.getpid(), signal.SIGKILL)

    def step(self, batch):
        assert "xltrain-weights-" not in Path("/proc/self/maps").read_text()
        return self.net(batch).square().mean()


class Pretrained(Model):
    def act(self, habit, rank):
        import peft
        import transformers

        kind = transformers.AutoModelForCausalLM
        if habit == "from_config":
            self.lm = kind.from_config(transformers.AutoConfig.from_pretrained("llama"))
        elif habit == "runs":  # As `experiment=sft` does.
            self.value = self.lm(torch.arange(3)[None]).logits.sum().item()
        elif habit == "lora":
            self.lm = peft.get_peft_model(self.lm, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
        else:
            self.lm = kind.from_pretrained("llama", dtype=getattr(torch, habit))


def build(parallel, target, habits, mode="test"):
    KEPT.clear()
    model = {"_target_": f"{__name__}.{target}", "habits": habits}
    return build_model(Config(model=model, parallel=ParallelConfig(parallel), mode=mode)), torch.get_rng_state()


def join(folder):
    os.chdir(folder)
    tempfile.tempdir = str(folder)
    model_init._MIN_BYTES = LAYER // 2
    xt.Engine(accel="cpu")


def compare(target, habits, mode="test"):
    """Checks the task against a plain build. Returns the bytes that this rank has written, and what it has said."""
    written, said, allocate = [], [], os.posix_fallocate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "posix_fallocate", lambda *args: (written.append(args[2]), allocate(*args)))
        patch.setattr(logger, "info", said.append)
        task, rng = build("fsdp", target, habits, mode)
    kept = KEPT.copy()
    plain, plain_rng = build("replicate", target, habits)
    if mode != "test":
        plain.float()
    found, expected = (dict((*each.named_parameters(), *each.named_buffers())) for each in (task, plain))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert [(type(each), each.requires_grad) for each in found.values()] == [
        (type(each), each.requires_grad) for each in expected.values()
    ]
    assert rng.equal(plain_rng) and (task.value, kept) == (plain.value, KEPT)
    assert task.net[3].weight is task.net[0].weight and task.net[0].weight.marked
    if not said:  # The matrices are mapped.
        large = [each for each in task.parameters() if each.nbytes >= LAYER // 2]
        assert not any(each.untyped_storage().resizable() for each in large)
    task.net[0].weight.data.add_(dist.get_rank() == 0)  # Which no other rank may see.
    dist.barrier()
    assert task.net[0].weight.equal(plain.net[0].weight) == (dist.get_rank() > 0)
    return sum(written), " ".join(said)


def compare_each(folder, cases, hosts=1):
    socket.gethostname = lambda: f"host-{int(os.environ['RANK']) % hosts}"
    join(folder)
    return [compare(*case) for case in cases]


def test_only_the_first_process_of_each_host_writes(tmp_path):
    # In matrices. The fourth is written before it is tied.
    layers = {(): 4, ("draws",): 4, ("loads", "device"): 4, ("copies",): 7, ("bf16",): 5.5}
    layers |= {("normalizes",): 4, ("compiles",): 4}
    cases = [
        *(("Model", list(habits)) for habits in layers),
        *(("Model", ["bf16"], mode) for mode in ("fit", "find_lr")),
    ]
    first, second, *others = on_ranks(4, compare_each, tmp_path, cases, hosts=2)
    assert first == second == [(count * LAYER, "") for count in (*layers.values(), 7, 7)]
    assert others == [[(0, "")] * len(cases)] * 2


def test_hugging_face_models_are_shared_and_a_mapped_one_is_not_written(tmp_path):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WIDTH, tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "llama")
    cases = [(["bfloat16"],), (["bfloat16", "lora"],), (["bfloat16"], "fit"), (["float32", "runs"],)]
    cases += [(["float32", "lora", "runs"],), (["from_config"],), (["from_config", "lora"],)]
    cases = [("Pretrained", *case) for case in cases]
    first, second = on_ranks(2, compare_each, tmp_path, cases)
    assert second == [(0, "")] * len(cases)
    assert [written / LAYER - 4 for written, _ in first] == [0, 0, 8, 8, 8, 4.5, 4.5]


def test_each_process_builds_its_own_where_sharing_would_change_the_task(tmp_path):
    reasons = {
        ("reads",): "the shared build raised",
        ("tries",): "the shared build raised",
        ("barrier", "reads", "barrier"): "it communicates",
        ("groups",): "it communicates",
        ("broadcasts",): "it communicates",
        ("asks",): "model.value differs",
        ("saves",): "it saves its weights",
        ("seeds",): "it seeds torch differently",
        ("generator",): "a torch.Generator of its own",
        ("detaches",): "it keeps",
        ("global device",): "it keeps",
    }
    _, second = on_ranks(2, compare_each, tmp_path, [("Model", list(habits)) for habits in reasons])
    for (written, said), reason in zip(second, reasons.values(), strict=True):
        assert written == 4 * LAYER and reason in said


def test_a_meta_tensor_that_outlasts_the_second_build_is_refused(tmp_path):
    _, second = Ranks(2, compare_each, tmp_path, [("Model", ["caches"])]).outcomes(60)
    assert second.kind == "ConfigError" and "still holds a tensor of the first build" in second.text


def compare_without_access(folder):
    join(folder)
    if dist.get_rank():
        os.path.samestat = lambda *stats: False
    return compare("Model", [])


def test_a_process_that_does_not_see_the_files_builds_its_own(tmp_path):
    assert "is another file here" in on_ranks(2, compare_without_access, tmp_path)[1][1]


@pytest.mark.parametrize("habit", ["fails on 0", "fails on 1", "killed on 0"])
def test_a_failed_build_ends_the_others_and_leaves_no_file(habit, tmp_path):
    outcomes = Ranks(2, compare_each, tmp_path, [("Model", [habit])]).outcomes(60)
    failed = outcomes.pop(int(habit[-1]))
    assert failed is None if "killed" in habit else failed.text == "no such model"
    assert isinstance(outcomes[0], Failed) and outcomes[0].kind == "PeerError"
    assert not list(tmp_path.glob("xltrain-*"))


def points():
    return torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(0))


def train(folder):
    os.chdir(folder)
    model_init._MIN_BYTES = LAYER // 2
    line = f"+model._target_={__name__}.Model +model.habits=[bf16] +dataset.train._target_={__name__}.points"
    line += " loader.batch_size=4 optim=sgd optim.lr=0.1 optim.momentum=0 engine.max_steps=2"
    assert main(f"{line} accel=cpu parallel=fsdp hydra.run.dir=run".split()) == 0


def test_a_fit_frees_the_files_and_is_that_of_a_plain_loop_in_fp32(tmp_path):
    on_ranks(2, train, tmp_path)
    plain = build("replicate", "Model", ["bf16"])[0].float()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        plain.net(points()).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(xt.load(tmp_path / "run", "last").state_dict(), plain.state_dict())
    assert any("the bfloat16 weights are now fp32" in log.read_text() for log in (tmp_path / "run").glob("*.log"))
