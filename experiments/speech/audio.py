"""Reads audio files, and turns sound into log-mel frames."""

from __future__ import annotations

import wave
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

BANDS = 48
FRAMES_PER_SECOND = 100
_TOP_FREQUENCY = 8000


class AudioError(Exception):
    """A file that holds no readable sound. The text says why."""


@dataclass(frozen=True)
class Sound:
    samples: torch.Tensor
    rate: int


def header(path: Path) -> tuple[int, int]:
    """The file's number of samples and its sampling rate."""
    try:
        with wave.open(str(path)) as file:
            return file.getnframes(), file.getframerate()
    except (wave.Error, EOFError):
        info = _with_soundfile("info", path)
        return info.frames, info.samplerate


def read(path: Path, start: int = 0, count: int | None = None) -> Sound:
    """`count` samples from `start` on, between -1 and 1, with the channels averaged."""
    try:
        with wave.open(str(path)) as file:
            file.setpos(start)
            wanted = file.getnframes() - start if count is None else count
            raw, width, channels = file.readframes(wanted), file.getsampwidth(), file.getnchannels()
            if len(raw) < wanted * width * channels:
                raise AudioError("is cut off: it holds less sound than its header says")
            return Sound(_decode_pcm(raw, width).view(-1, channels).mean(1), file.getframerate())
    except (wave.Error, EOFError):
        frames = -1 if count is None else count
        samples, rate = _with_soundfile("read", path, frames=frames, start=start, dtype="float32", always_2d=True)
        return Sound(torch.from_numpy(samples).mean(1), rate)


def frame_count(samples: int, rate: int) -> int:
    """How many frames `log_mel` makes."""
    return 1 + samples // round(rate / FRAMES_PER_SECOND)


def log_mel(sound: Sound) -> torch.Tensor:
    """Frames of shape (time, BANDS). Windows and bands are set in seconds and hertz, so any sampling rate will do."""
    size = 2 * round(sound.rate * 0.0125)
    hop, window = round(sound.rate / FRAMES_PER_SECOND), torch.hann_window(size)
    spectrum = torch.stft(sound.samples, size, hop, window=window, pad_mode="constant", return_complex=True)
    power = (spectrum.real.square() + spectrum.imag.square()).T / size**2
    bands = (power @ _mel_filters(size, sound.rate) + 1e-9).log()
    return (bands - bands.mean(0)) / 3


@lru_cache
def _mel_filters(size: int, rate: int) -> torch.Tensor:
    def mel(hertz: torch.Tensor) -> torch.Tensor:
        return torch.log1p(hertz / 700)

    spacing = mel(torch.tensor(_TOP_FREQUENCY)) / (BANDS + 1)
    places = mel(torch.fft.rfftfreq(size, 1 / rate)) / spacing
    return (1 - (places[:, None] - torch.arange(1, BANDS + 1)).abs()).clamp(min=0)


def _decode_pcm(raw: bytes, width: int) -> torch.Tensor:
    if width == 1:
        return (torch.frombuffer(bytearray(raw), dtype=torch.uint8).float() - 128) / 128
    # The two most significant bytes of each sample are precise enough.
    top = torch.frombuffer(bytearray(raw), dtype=torch.uint8).view(-1, width)[:, -2:]
    return top.flatten().clone().view(torch.int16).float() / 2**15


def _with_soundfile(function: str, path: Path, **options: Any) -> Any:
    try:
        import soundfile
    except ImportError:
        raise AudioError(
            "is not a plain PCM WAV file. For FLAC, Ogg, MP3 and other kinds of WAV, run `pip install soundfile`"
        ) from None
    try:
        return getattr(soundfile, function)(str(path), **options)
    except soundfile.SoundFileError as error:
        raise AudioError(f"is not readable audio ({error})") from None
