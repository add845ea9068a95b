"""What the stream stages need of private modules."""

import csv

import pytest

import xltrain as xt
from xltrain.data import records, source


def test_without_the_collate_registry_only_unbatched_rows_are_refused(monkeypatch):
    monkeypatch.delattr("torch.utils.data._utils.collate.default_collate_fn_map")
    rows = source([[1, 2, 3, 4]]).pack(2)
    assert [batch.tokens.tolist() for batch in rows.batch(2)] == [[[1, 2], [3, 4]]]
    with pytest.raises(xt.ConfigError, match=r"pack\(\) without a batch.* relies on .*default_collate_fn_map"):
        list(rows)


def test_a_long_csv_field_leaves_the_limit_of_the_process_alone(tmp_path):
    limit = csv.field_size_limit()
    (tmp_path / "a.csv").write_text("text\n" + "a" * 200_000)
    assert [len(record["text"]) for record in records(tmp_path / "a.csv")] == [200_000]
    assert csv.field_size_limit() == limit
