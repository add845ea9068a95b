"""Users' manifests and audio files."""

import json
import math
import struct
import sys
import wave

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xltrain as xt
from xltrain.experiments.speech import audio, text
from xltrain.experiments.speech.manifest import bucket_widths, read_manifest, recordings
from xltrain.experiments.speech.model import Recogniser


def tone(seconds, rate):
    return [0.5 * math.sin(2 * math.pi * 440 * n / rate) for n in range(round(seconds * rate))]


def write_wav(path, seconds=0.5, rate=8000, width=2, channels=1):
    def encoded(value):
        number = round(value * 2 ** (8 * width - 1))
        return bytes([number + 128]) if width == 1 else number.to_bytes(width, "little", signed=True)

    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(b"".join(encoded(value) * channels for value in tone(seconds, rate)))
    return path


@pytest.fixture
def manifest(tmp_path):
    (tmp_path / "audio").mkdir()
    write_wav(tmp_path / "audio/a.wav")
    write_wav(tmp_path / "audio/b é.wav", seconds=1, rate=16000)

    def write(*lines, encoding="utf-8", newline="\n"):
        path = tmp_path / "train.jsonl"
        content = newline.join(x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in lines)
        path.write_bytes(content.encode(encoding))
        return path

    return write


WENET = {"key": "a", "wav": "audio/a.wav", "txt": "你好"}
NEMO = {"audio_filepath": "audio/b é.wav", "duration": 1.0, "text": " café \u2028 noir"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_both_layouts_read_alike_however_the_file_was_saved(manifest, encoding, newline):
    found = read_manifest(manifest(WENET, "  ", NEMO, "", encoding=encoding, newline=newline))
    assert [(u.line, u.path.name, u.text, u.samples) for u in found] == [
        (1, "a.wav", "你好", 4000),
        (3, "b é.wav", "café noir", 16000),
    ]


def test_comments_and_trailing_commas_are_harmless(manifest):
    assert [u.line for u in read_manifest(manifest("# made by hand", json.dumps(WENET) + ",", NEMO))] == [2, 3]


def test_audio_is_found_from_the_working_folder_and_by_a_windows_path(manifest, tmp_path, monkeypatch):
    path = manifest({"wav": "a.wav", "txt": "x"}, {"wav": "audio\\a.wav", "txt": "y"})
    monkeypatch.chdir(tmp_path / "audio")
    assert [u.path for u in read_manifest(path)] == [tmp_path / "audio/a.wav"] * 2


def test_a_line_may_mark_a_part_of_its_file(manifest):
    lines = [{**NEMO, "offset": 0.25, "duration": 0.5}, {**WENET, "start": 0.1, "end": 0.51}]
    assert [(u.start, u.samples) for u in read_manifest(manifest(*lines))] == [(4000, 8000), (800, 3200)]


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ('{"wav": "audio/a.wav", "txt": "cut', "not one whole JSON object"),
        ("[1, 2]", "JSON list"),
        ({"wav": "audio/a.wav"}, 'neither "txt" nor "text"'),
        ({"path": "audio/a.wav", "txt": "x"}, 'neither "wav" nor "audio_filepath"'),
        ({**WENET, "text": "other"}, "differ"),
        ({**WENET, "txt": 7}, "must be text"),
        ({**WENET, "wav": "gone.wav"}, "'gone.wav' doesn't exist"),
        ({**WENET, "wav": "train.jsonl"}, "pip install soundfile"),
        ({**WENET, "offset": 3, "duration": 1}, "doesn't lie in the audio"),
        ({**WENET, "offset": "soon"}, "number of seconds"),
    ],
)
def test_every_bad_line_is_named(manifest, line, says, monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(xt.DataError, match=rf"(?s)train.jsonl, line 3: [^\n]*{says}.*line 5: "):
        read_manifest(manifest(WENET, "", line, NEMO, line))


def test_a_file_that_is_missing_empty_or_not_unicode_is_refused(manifest, tmp_path):
    with pytest.raises(xt.DataError, match="can't be read: No such file"):
        read_manifest(tmp_path / "none.jsonl")
    with pytest.raises(xt.DataError, match="JSON array"):
        read_manifest(manifest(json.dumps([WENET, NEMO], indent=2)))
    with pytest.raises(xt.DataError, match="lists no recordings"):
        read_manifest(manifest("", ""))
    with pytest.raises(xt.DataError, match="line 1: this is not UTF-8"):
        read_manifest(manifest({**WENET, "txt": "café"}, encoding="cp1252"))


@pytest.mark.parametrize(("kept", "says"), [(1001, "cut off"), (None, "No such file")])
def test_audio_that_fails_while_it_is_read_is_named_with_its_line(manifest, tmp_path, kept, says):
    data, path = recordings(manifest(NEMO, WENET)), tmp_path / "audio/a.wav"
    path.write_bytes(path.read_bytes()[:kept]) if kept else path.unlink()
    with pytest.raises(xt.DataError, match=f"line 2: .*a.wav.*{says}"):
        list(data)


@pytest.mark.parametrize("buckets", [0, 1, 3])
def test_each_recording_is_batched_once_with_room_for_its_transcript(manifest, buckets):
    said = ["a", "", "far too many words for so short a sound", "bb"]
    path = manifest(*({**(WENET if n % 2 else {"wav": NEMO["audio_filepath"]}), "txt": x} for n, x in enumerate(said)))
    heard = []
    for batch in recordings(path, shuffle=True, frame_budget=250, buckets=buckets):
        for row in range(batch.num_samples):
            tokens = batch.data["tokens"][row, : batch.lengths["tokens"][row]].tolist()
            assert batch.lengths["frames"][row] >= 4 * text.shortest_alignment(tokens)
            heard.append(text.decode(tokens))
    assert sorted(heard) == sorted(said)


@pytest.mark.parametrize(("width", "channels"), [(1, 1), (2, 2), (3, 1), (4, 2)])
def test_pcm_of_any_width_decodes_to_the_sound(tmp_path, width, channels):
    sound = audio.read(write_wav(tmp_path / "a.wav", 0.05, width=width, channels=channels), start=10, count=100)
    assert torch.allclose(sound.samples, torch.tensor(tone(0.05, 8000)[10:110]), atol=0.005 if width == 1 else 1e-4)


def test_other_formats_are_read_through_soundfile(tmp_path):
    pytest.importorskip("soundfile")
    samples = tone(0.05, 8000)
    header = struct.pack(
        "<4sI4s4sIHHIIHH4sI", b"RIFF", 1636, b"WAVE", b"fmt ", 16, 3, 1, 8000, 32000, 4, 32, b"data", 1600
    )
    (tmp_path / "float.wav").write_bytes(header + struct.pack("<400f", *samples))
    assert audio.header(tmp_path / "float.wav") == (400, 8000)
    assert torch.allclose(audio.read(tmp_path / "float.wav", 10, 100).samples, torch.tensor(samples[10:110]))


@pytest.mark.parametrize("rate", [8000, 16000, 22050, 44100])
def test_a_tone_lands_in_the_same_band_at_any_rate(rate):
    samples = torch.tensor([0.0] * (rate // 5) + tone(0.2, rate))
    frames = audio.log_mel(audio.Sound(samples, rate))
    assert len(frames) == audio.frame_count(len(samples), rate)
    # 440 Hz is 9.5 of 49 equal mel steps to 8 kHz, between the centres of bands 8 and 9.
    assert frames[30].argmax() in (8, 9)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 99), min_size=1, max_size=30))
def test_a_second_bucket_goes_where_it_saves_the_most(lengths):
    def padded(widths):
        return sum(min(width for width in widths if width >= length) for length in lengths)

    assert padded(bucket_widths(lengths, 2)) == min(padded([length, max(lengths)]) for length in lengths)
    assert len(bucket_widths(lengths, 4)) == min(4, len(set(lengths)))


@pytest.mark.parametrize("buckets", [0, 2])
def test_predictions_name_their_lines_however_the_batches_fall(manifest, buckets):
    lines = [{"wav": "audio/b é.wav", "txt": "long"}, "", {"wav": "audio/a.wav", "txt": "short"}]
    torch.manual_seed(0)
    model, run = Recogniser(width=8, layers=1), xt.Engine(accel="cpu", progress=False)

    def heard(*entries):
        batches = run.predict(model, recordings(manifest(*entries), buckets=buckets))
        return {line: said for batch in batches for line, said in batch.items()}

    first, last = heard(lines[0])[1], heard(lines[2])[1]
    assert heard(*lines) == {1: first, 3: last} and first != last
