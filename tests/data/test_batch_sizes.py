"""A batch weighs as many samples as it was made of, whatever its first axis is."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, default_collate

import xltrain as xt
from tests.support import engine, told
from xltrain.data import source


class Means(xt.Task):
    """Each batch's loss is its place in the pass, so that the mean over batches shows their weights."""

    def __init__(self):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.zeros(())), []

    def step(self, batch):
        self.batches.append(batch)
        return self.weight * 0 + len(self.batches)


class Streamed(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def assert_sizes(data, sizes):
    result, task = engine(max_epochs=1).fit(Means(), data), Means()
    assert (result.epochs[0]["samples"], told(result)) == (sum(sizes), [])
    mean = sum(place * size for place, size in enumerate(sizes, 1)) / sum(sizes)
    assert engine().evaluate(task, data)["test/loss"] == pytest.approx(mean)
    return task.batches


def sequence(length):
    return torch.ones(length), length % 2


def picture(boxes):
    return torch.ones(3, 4, 4 + boxes), {"boxes": torch.ones(boxes, 4), "labels": torch.ones(boxes)}


def time_first(samples):
    return pad_sequence([tokens for tokens, _ in samples])


KINDS = {
    "detection": (picture, lambda samples: tuple(zip(*samples, strict=True))),
    "a list of samples": (picture, list),
    "a list of images": (lambda number: picture(number)[0], list),
    "time-first": (sequence, lambda samples: (time_first(samples), time_first(samples))),
    "time-first, with labels": (sequence, lambda samples: (time_first(samples), torch.ones(len(samples)))),
    "time-first, from text": (str, lambda samples: torch.ones(9, len(samples))),
    "in one row": (sequence, lambda samples: {"tokens": torch.cat([tokens for tokens, _ in samples])[None]}),
    "in one row, from lists": (
        lambda length: {"tokens": [1] * length},
        lambda samples: {"tokens": torch.tensor([[token for sample in samples for token in sample["tokens"]]])},
    ),
    "nodes and edges": (sequence, lambda samples: (torch.ones(40, 5), torch.ones(2, 60), torch.ones(len(samples)))),
    "two views": (lambda number: torch.ones(5, 5), lambda samples: torch.stack(samples * 2)),
    "nested views": (lambda number: ([torch.ones(5, 6)] * 2, [0, 1]), default_collate),
    "nothing to count": (str, lambda samples: {"text": "".join(samples)}),
}
FORMS = {"map-style": list, "stream": Streamed, "chain": lambda samples: source(samples, seek=True)}


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=9), st.integers(1, 4), st.sampled_from(list(FORMS)))
def test_a_collated_batch_has_the_size_of_its_samples(kind, numbers, size, form):
    make, collate = KINDS[kind]
    loader = DataLoader(FORMS[form](list(map(make, numbers))), size, collate_fn=collate)
    batches = assert_sizes(loader, [len(numbers[at : at + size]) for at in range(0, len(numbers), size)])
    assert repr(batches) == repr(list(loader))


@pytest.mark.parametrize("form", FORMS)
def test_the_size_comes_along_from_workers(form):
    make, collate = KINDS["time-first"]
    assert_sizes(
        DataLoader(FORMS[form](list(map(make, range(5, 12)))), 3, num_workers=1, collate_fn=collate), [3, 3, 1]
    )


def joined(items):
    return [torch.cat(parts) for parts in zip(*items, strict=True)]


def test_items_that_are_batches_count_for_their_samples():
    items = [(torch.ones(size, 1), torch.ones(size, 1)) for size in (5, 2, 1, 4)]
    assert_sizes(DataLoader(items, 1, collate_fn=lambda items: items[0]), [5, 2, 1, 4])
    assert_sizes(DataLoader(items, 2, collate_fn=joined), [7, 5])
    lists = [[(torch.ones(4), 0)] * size for size in (5, 2, 3)]
    assert_sizes(DataLoader(lists, 1, collate_fn=lambda items: default_collate(items[0])), [5, 2, 3])


@pytest.mark.parametrize("workers", [0, 1])
def test_the_fields_that_getitems_gives_are_not_taken_for_samples(workers):
    class Gathers(list):
        def __getitems__(self, indices):
            return [torch.ones(len(indices), 3), torch.tensor(indices)]

    loader = DataLoader(Gathers(range(9)), 4, num_workers=workers, collate_fn=lambda batch: batch)
    assert repr(assert_sizes(loader, [4, 4, 1])) == repr(list(loader))


def test_samples_that_the_collate_function_drops_do_not_count():
    rows = [torch.full((4,), float(number)) for number in (1, 0, 1, 1, 1, 1, 1, 1, 0, 0, 1)]
    assert_sizes(DataLoader(rows, 4, collate_fn=lambda rows: torch.stack([x for x in rows if x.any()])), [3, 4, 1])
    pictures = [picture(3), None, picture(3), picture(3), None, None]
    loader = DataLoader(pictures, 3, collate_fn=lambda samples: tuple(zip(*filter(None, samples), strict=True)))
    assert_sizes(loader, [2, 1])


def test_a_batch_that_states_its_size_is_believed_over_the_loader():
    class Counted:
        def __init__(self, samples):
            self.num_samples = sum(samples)

    assert_sizes(DataLoader([1, 2, 3, 4, 5], 2, collate_fn=Counted), [3, 7, 5])


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        (tuple(zip(picture(3), picture(3), strict=True)), 2),
        (tuple(zip(picture(3), strict=True)), 1),
        (tuple(zip(picture(1), picture(5), strict=True)), 2),
        ((torch.ones(4, 9), torch.ones(4), torch.ones(9, 9)), 4),
        ({"mask": torch.ones(1, 1, 9, 9), "tokens": torch.ones(4, 9)}, 4),
        ((torch.ones(1, 9), torch.ones(9, 9)), 1),
        ((torch.ones(9, 9), torch.ones(9)), 9),
    ],
)
def test_ordinary_batches_need_no_loader_to_tell_their_size(batch, size):
    assert_sizes([batch, torch.ones(7)], [size, 7])


def stacked_images(samples):
    return torch.stack([image[..., :4] for image, _ in samples]), [target for _, target in samples]


@pytest.mark.parametrize("collate", [KINDS["detection"][1], stacked_images], ids=["lists", "stacked images"])
@settings(max_examples=12)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=9), st.integers(1, 4))
def test_zipped_loaders_with_ragged_targets_have_the_size_of_each(collate, boxes, size):
    loader = DataLoader(list(map(picture, boxes)), size, collate_fn=collate)
    sizes = [len(boxes[at : at + size]) for at in range(0, len(boxes), size)]
    assert_sizes(list(zip(loader, loader, strict=True)), sizes)


def test_zipped_loaders_of_different_sizes_need_a_weight():
    loaders = [DataLoader([picture(3)] * 4, size, collate_fn=stacked_images) for size in (2, 4)]
    with pytest.raises(xt.ConfigError, match="disagree about its size"):
        engine(max_epochs=1).fit(Means(), zip(*loaders, strict=False))
