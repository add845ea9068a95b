"""`experiment=sft`, on tiny random models and a tokenizer that is built here."""

import json
import logging
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import xltrain as xt
from tests.ranks import on_ranks
from tests.support import assert_same, engine, saved, summary
from xltrain.app import main
from xltrain.experiments.sft import loss
from xltrain.experiments.sft.chats import ChatEncoder, chat_files
from xltrain.experiments.sft.task import ChatModel, ReportLeftOut

pytestmark = pytest.mark.slow
WORDS = ["<unk>", "<end>", "<eos>", "<user>", "<assistant>", "<system>", "think", *"abcdefghijklm"]
TURNS = "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end>\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<assistant> {% endif %}"
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
ATTENTION = {**SIZES, "num_key_value_heads": 1, "head_dim": 8}
MODELS = {
    "llama": ATTENTION,
    "gemma2": {**ATTENTION, "final_logit_softcapping": 0.5, "sliding_window": 4},
    "granite": {**ATTENTION, "logits_scaling": 4.0},
    "mistral": {**ATTENTION, "sliding_window": 6},
    "lfm2": {**SIZES, "num_key_value_heads": 1, "layer_types": ["conv", "full_attention"]},
    "bloom": {"hidden_size": 16, "n_layer": 1, "n_head": 2},
    "roberta": {**SIZES, "is_decoder": True},
}


def tokenizer(template=TURNS + PROMPT):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(WORDS[:6])
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", chat_template=template)


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.fixture
def chats(tmp_path, monkeypatch):
    """Those that count. The file also has two that are too long, and one without an answer."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", [])
    rng = random.Random(0)
    texts = (" ".join(rng.choices(WORDS[7:], k=rng.randint(1, 4))) for _ in range(200))
    good = [turns(*(next(texts) for _ in range(rng.choice([2, 4])))) for _ in range(40)]
    everything = [turns("a", "b " * 40), *good, turns("a"), turns("a " * 40, "b")]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in everything))
    return good


def save_model(kind="llama", **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 2}
    config = AutoConfig.for_model(kind, vocab_size=len(WORDS), initializer_range=0.2, **ids, **MODELS[kind] | changes)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained("tiny")
    tokenizer().save_pretrained("tiny")
    return model


def loss_alone(model, chats):
    """The mean over the answers' tokens, with a forward pass for each conversation."""
    total, count = 0, 0
    for chat in chats:
        ids, labels = [], []
        for message in chat:
            turn = [WORDS.index(word) for word in [f"<{message['role']}>", *message["content"].split(), "<end>"]]
            ids += turn
            labels += [-100, *turn[1:]] if message["role"] == "assistant" else [-100] * len(turn)
        logits = model(input_ids=torch.tensor([ids])).logits[0, :-1]
        total = total + torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")
        count += sum(label >= 0 for label in labels)
    return total / count


@pytest.mark.parametrize("kind", MODELS)
def test_the_loss_and_gradients_are_those_of_each_conversation_alone(kind, chats, monkeypatch):
    monkeypatch.setattr(loss, "_CPU_CHUNK", 1)
    model = save_model(kind)
    tokenizer().save_pretrained("words")  # Beside some configs, AutoTokenizer would load that model's own class.
    task = ChatModel("tiny").eval()
    calls = []
    task.model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: calls.append(inputs[0]))
    task.run = type("Run", (), {"warn": lambda self, text: calls.append(text)})()
    (batch,) = chat_files("chats.jsonl", "words", 32, 40)
    found, expected = task.step(batch).loss, loss_alone(model, chats)
    (found + expected).backward()
    assert found.item() == pytest.approx(expected.item(), abs=1e-5)
    for own, other in zip(task.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(own.grad, other.grad, atol=1e-5, rtol=1e-4)
    assert isinstance(calls[0], str) == (kind == "roberta")
    assert (len(calls) == 1 and calls[0].numel() == batch.num_tokens) == (kind in ("llama", "granite"))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TURNS + PROMPT, ["b <end> d <end>"]),
        (TURNS, ["b <end> d <end>"]),
        (TURNS + PROMPT.replace("{% endif", "{% else %}<eos>{% endif"), ["b <end> d <end>"]),
        (
            TURNS.replace("{{ m.c", "{% if loop.last and m.role == 'assistant' %}think {% endif %}{{ m.c") + PROMPT,
            ["think b <end>", "think d <end>"],
        ),
    ],
)
def test_every_answer_is_labelled_with_its_end_of_turn(template, expected):
    encode = ChatEncoder(tokenizer(template), 32)

    def answers(record):
        return [" ".join(WORDS[label] for label in each["labels"] if label >= 0) for each in encode(record)]

    assert answers({"messages": turns("a", "b", "c", "d", "e")}) == expected
    last = answers({"prompt": "c", "completion": "d"})
    assert last == answers({"prompt": turns("a", "b", "c"), "completion": turns("c", "d")[1:]})
    assert last[0].removeprefix("think ") == "d <end>"


def test_other_forms_of_a_chat_give_the_same_sample_or_are_refused():
    calls = "{% for call in m.tool_calls or [] %} {{ call.function.arguments.x }}{% endfor %} <end>"
    encode = ChatEncoder(tokenizer(TURNS.replace(" <end>", calls) + PROMPT), 32)
    system, (question, answer) = {"role": "system", "content": "a"}, turns("b", "c")
    called = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": '{"x": "c"}'}}]}
    for record in [
        {"system": "a", "conversations": [{"from": "human", "value": "b"}, {"from": "gpt", "value": "c"}]},
        {"messages": json.dumps([system, question, answer])},
        {"messages": [system, *turns([{"type": "text", "text": "b"}], [{"type": "text", "text": "c"}])]},
        {"messages": [system, *turns("b", "c<end>", "d"), {**answer, "weight": 0}]},
        {"prompt": [system, question], "completion": [called]},
    ]:
        (sample,) = encode(record)
        assert " ".join(WORDS[each] for each in sample["input_ids"]) == "<system> a <end> <user> b <end> <assistant> c"
        assert [WORDS[each] for each in sample["labels"] if each >= 0] == ["c", "<end>"]
    assert encode({"prompt": "a", "completion": 0})[0]["labels"].max() >= 0
    for messages, problem in [
        ([question, called], "leaves out the tool_calls"),
        (turns("<user> b <end> <assistant>", "c"), "template already"),
        (turns([{"type": "image"}], "c"), "must be text"),
        ([{"from": "function_call", "value": "b"}], "`from` one of"),
    ]:
        with pytest.raises(ValueError, match=problem):
            ChatEncoder(tokenizer(), 32)({"messages": messages})


@pytest.mark.parametrize("template", [None, TURNS.replace("<end>", ""), TURNS + PROMPT.replace("> ", "> think")])
def test_a_template_whose_answers_cannot_be_found_is_refused(template):
    with pytest.raises(xt.ConfigError, match="chat template"):
        ChatEncoder(tokenizer(template), 32)


COMMAND = "experiment=sft accel=cpu model.name=tiny dataset.train.path=chats.jsonl dataset.val.path=chats.jsonl"
RUN = [*COMMAND.split(), "dataset.length=32", "optim.lr=0.01", "engine.log_every_n_steps=3"]


class Stop(xt.Callback):
    def on_step_end(self, run):
        if run.step == 4:
            run.request_stop()


@pytest.mark.parametrize("rank", [0, 2])
def test_a_run_resumes_exactly_reports_what_it_left_out_and_exports(rank, chats, capfd):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if rank:
        pytest.importorskip("peft")
    before, command = loss_alone(save_model(), chats).item(), [*RUN, f"model.lora_rank={rank}"]
    assert main([*command, "hydra.run.dir=whole"]) == 0
    assert main([*command, f"callbacks.stop._target_={__name__}.Stop", "hydra.run.dir=run"]) == 0
    capfd.readouterr()
    assert main(["resume=run"]) == main(["resume=run", "mode=export"]) == 0
    assert "all passes: 2 longer than dataset.length, and 1 without" in "".join(capfd.readouterr())
    assert_same(saved(Path("run"))["model"], saved(Path("whole"))["model"])
    best = summary(Path("run"))["best"]["metrics"]
    assert (best["val/too_long"], best["val/no_answer"]) == (2, 1)
    exported = loss_alone(AutoModelForCausalLM.from_pretrained("run/export"), chats).item()
    assert exported == pytest.approx(best["val/loss"], abs=1e-5) and exported < before
    assert AutoTokenizer.from_pretrained("run/export").chat_template == TURNS + PROMPT
    if not rank and pytest.importorskip("peft"):
        rules = ["init=run", "init_rename=[:base_model.model,:base_layer]", "init_skip=[lora_*]", "optim.lr=0"]
        assert main([*RUN, *rules, "model.lora_rank=2", "engine.max_steps=1", "hydra.run.dir=lora"]) == 0
        assert summary(Path("lora"))["best"]["metrics"]["val/loss"] == pytest.approx(exported, abs=1e-5)


def command_in(folder, command):
    os.chdir(folder)
    assert main(command) == 0


def test_a_tied_model_trains_under_tensor_parallelism_as_on_one_process(chats):
    save_model(num_key_value_heads=2, tie_word_embeddings=True)
    command = [*RUN, "engine.max_steps=3", "+optim.eps=1e-3"]
    assert main([*command, "hydra.run.dir=whole"]) == 0
    on_ranks(2, command_in, Path.cwd(), [*command, "hydra.run.dir=split", "parallel=fsdp", "parallel.tensor=2"])
    assert_same(xt.load("split", "last"), xt.load("whole", "last"), 1e-5)


def test_mixed_precision_and_recompute_train_and_a_batch_without_labels_is_counted(chats):
    model = save_model()
    one_sgd_step(model, chats)
    Path("none.jsonl").write_text(json.dumps({"messages": turns("a")}))
    batches = [*chat_files("none.jsonl", "tiny", 32, 1), *chat_files("chats.jsonl", "tiny", 32, 40)]
    task, report = ChatModel("tiny"), ReportLeftOut()
    options = {"precision": "bf16", "recompute": True, "log_every_n_steps": 1, "callbacks": [report]}
    engine(max_epochs=1, optimizer=lambda weights: torch.optim.SGD(weights, lr=0.1), **options).fit(task, batches)
    assert_same(task.model.state_dict(), model.state_dict(), 2e-3)
    assert report.counts == {"too_long": 2, "no_answer": 2}


def test_batches_of_other_lengths_compile_nothing_new(chats):
    save_model()
    task, graphs, counts = ChatModel("tiny"), [], []
    step = torch.compile(task.step, backend=lambda graph, inputs: graphs.append(graph) or graph, dynamic=False)
    for batch in chat_files("chats.jsonl", "tiny", 32, 4):
        assert step(batch).loss.item() == pytest.approx(task.step(batch).loss.item(), abs=1e-5)
        counts.append(len(graphs))
    assert counts[0] == counts[-1] and any("attention" in graph.code for graph in graphs)


def one_sgd_step(model, chats):
    loss_alone(model, chats).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.zero_grad()


def test_a_sharded_step_is_that_of_a_plain_loop(chats):
    model = save_model()
    one_sgd_step(model, chats)
    sharded = "parallel=fsdp accel.processes=2 dataset.batch_size=40 schedule.warmup_steps=0 hydra.run.dir=run"
    sgd = "optim=sgd optim.lr=0.1 optim.momentum=0 engine.gradient_clip_val=null dataset.length=32"
    subprocess.run([sys.executable, "-m", "xltrain", *f"{COMMAND} {sharded} {sgd}".split()], check=True, timeout=200)
    assert_same(xt.load("run").model.state_dict(), model.state_dict(), 1e-5)


@pytest.mark.xla
def test_captured_steps_on_xla_are_those_of_a_plain_loop(chats, capfd):
    model, options = save_model(), {"accel": "xla_cpu", "capture": True, "max_steps": 6}
    batches = list(chat_files("chats.jsonl", "tiny", 32, 24)) * 6
    task = ChatModel("tiny")
    engine(**options, optimizer=lambda weights: torch.optim.SGD(weights, lr=0.1)).fit(task, batches)
    for _ in range(6):
        one_sgd_step(model, chats)
    assert_same(task.model.cpu().state_dict(), model.state_dict(), 1e-4)
    output = capfd.readouterr().out
    assert "replayed 67% of 6" in output and "fell back to the CPU: none" in output
    for kind, message in [("mistral", "dataset.length=6"), ("lfm2", "recurrent layers")]:
        save_model(kind)
        with pytest.raises(xt.ConfigError, match=message):
            engine(**options).fit(ChatModel("tiny"), batches)
