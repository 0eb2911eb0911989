"""Print the relative L2 error of y in each precision, against float32, for trained layers on real input.

It needs PyTorch, the packages of examples/requirements-data.txt, and Debian's pocketsphinx-testdata.
"""

import argparse
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

import mklpack as mp
import mklpack.convert

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import detect_speech
import pronounce
from datafiles import data_file
from detect_speech import Floats

RESEMBLYZER_SHA256 = "39373b86598fa3da9fcddee6142382efe09777e8d37dc9c0561f41f0070f134e"

# Column title -> precision and input_precision
SETTINGS = {
    "int16": ("int16", None),
    "int16 throughout": ("int16", "int16"),
    "bfloat16": ("bfloat16", None),
    "int8": ("int8", None),
    "int8 throughout": ("int8", "int8"),
}


class Trained(NamedTuple):
    """A layer, and a call that it meets in use."""

    layer: mp.GRU | mp.LSTM
    x: Floats
    keywords: dict[str, Any]

    def error(self, precision: str, input_precision: str | None = None) -> float:
        exact = self.layer(self.x, **self.keywords)[0]
        y = self.layer.quantize(precision, input_precision=input_precision)(self.x, **self.keywords)[0]
        return float(np.linalg.norm(y - exact) / np.linalg.norm(exact))


def end_to_end(layer: mp.GRU | mp.LSTM, sequences: list[Floats], **keywords: Any) -> Trained:
    offsets = np.cumsum([0, *map(len, sequences)])
    return Trained(layer, np.concatenate(sequences), {"offsets": offsets, **keywords})


def recordings() -> list[Floats]:
    paths = sorted(detect_speech.DEBIAN_RECORDINGS.glob("*/*.wav"))
    if not paths:
        raise SystemExit("install Debian's pocketsphinx-testdata")
    return [detect_speech.read_frames(path) for path in paths]


def power_spectra(frames: Floats) -> Floats:
    """(steps, 201): of a Hann window of 25 ms, every 10 ms."""
    windows = sliding_window_view(frames.ravel(), 400)[::160] * np.hanning(401)[:-1]
    return np.square(np.abs(np.fft.rfft(windows)), dtype=np.float32)


def mel_filters(count: int) -> Floats:
    """(201, count): triangles of equal area on Slaney's scale, which is linear up to 1 kHz, or 15 mels."""
    mels_per_neper = 27 / np.log(6.4)
    mels = np.linspace(0, 15 + mels_per_neper * np.log(8), count + 2)
    edges = 1000 * np.where(mels < 15, mels / 15, np.exp((mels - 15) / mels_per_neper))
    hertz = np.linspace(0, 8000, 201)
    triangles = [np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0]) for at in sliding_window_view(edges, 3)]
    return np.stack(triangles, axis=1, dtype=np.float32)


def pronunciation_encoder() -> Trained:
    model, words = pronounce.Pronouncer(), pronounce.sample_dictionary(500)
    return end_to_end(model.encoder, [model.letter_vectors[pronounce.spell(word)] for word in words])


def pronunciation_decoder() -> Trained:
    """It is fed the phonemes that it says in float32."""
    model, words = pronounce.Pronouncer(), list(pronounce.sample_dictionary(500))
    said = [[pronounce.START, *map(pronounce.PHONEMES.index, phonemes)] for phonemes in model(words)]
    return end_to_end(
        model.decoder, [model.phoneme_vectors[each] for each in said], state=model.encode(words)
    )


def speech_detector() -> Trained:
    detector, features = detect_speech.SpeechDetector(), []
    for frames in recordings():
        detector.reset()
        features.append(np.concatenate([detector.encode(frame) for frame in frames]))
    return end_to_end(detector.lstm, features)


def speaker_encoder() -> Trained:
    """Resemblyzer's three-layer LSTM, which takes 1.6 s of mel spectra with no logarithm."""
    # PyTorch 2.16 reads so old a format only as a pickle, which could run code. So no other file will do.
    path = data_file("resemblyzer", "resemblyzer/pretrained.pt")
    if hashlib.sha256(path.read_bytes()).hexdigest() != RESEMBLYZER_SHA256:
        raise ValueError(f"{path} is not the file that Resemblyzer published")
    saved = torch.load(path, "cpu", weights_only=False)
    layer = mp.LSTM(40, 256, num_layers=3)
    layer.load_state_dict(saved["model_state"], prefix="lstm.")
    mels = [power_spectra(frames) @ mel_filters(40) for frames in recordings()]
    return end_to_end(layer, [each[t : t + 160] for each in mels for t in range(0, len(each), 160)])


def power_spectra_model() -> Trained:
    """A two-layer LSTM that learns here, briefly, to predict the next log spectrum from raw power spectra."""
    sequences = [power_spectra(frames) for frames in recordings()]
    spectra = torch.from_numpy(np.concatenate(sequences))
    logs = torch.log(spectra + 1e-8)
    targets = (logs - logs.mean(0)) / logs.std(0)
    torch.manual_seed(0)
    lstm, head = torch.nn.LSTM(201, 128, 2), torch.nn.Linear(128, 201)
    optimiser = torch.optim.Adam([*lstm.parameters(), *head.parameters()], 1e-2)
    for _ in range(150):
        times = torch.arange(32)[:, None] + torch.randint(len(spectra) - 33, (16,))
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(head(lstm(spectra[times])[0]), targets[times + 1]).backward()
        optimiser.step()
    return end_to_end(mp.convert.from_torch(lstm), sequences)


MODELS: dict[str, Callable[[], Trained]] = {
    "Pronunciation, encoder": pronunciation_encoder,
    "Pronunciation, decoder": pronunciation_decoder,
    "Speech detector": speech_detector,
    "Speaker encoder": speaker_encoder,
    "Power spectra": power_spectra_model,
}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| |", " | ".join(SETTINGS), "|")
    print("|---|" + "--:|" * len(SETTINGS))
    for name, make in MODELS.items():
        trained = make()
        errors = [f"{trained.error(*setting):.1e}".replace("e-0", "e-") for setting in SETTINGS.values()]
        print("|", name, "|", " | ".join(errors), "|")


if __name__ == "__main__":
    main()
