"""Times `mklpack.onnx.accelerate` against plain ONNX Runtime, on exported models and on published files.

It needs PyTorch, and the packages in examples/requirements-data.txt. Piper and Kokoro, 390 MB together, are
downloaded from Hugging Face by `huggingface_hub`.
"""

from __future__ import annotations

import argparse
import logging
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn

from mklpack.bench.onnx_file import PLAIN, compare, sessions_for
from mklpack.bench.onnx_inputs import Feed
from mklpack.bench.report import duration
from mklpack.bench.runtimes import published_models, torch_models
from mklpack.onnx._tuning.profiling import options_for

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import speak
from datafiles import data_file

THEIR_INT8 = "their int8"


class Fed(nn.Module):
    """A model of `mklpack bench`, which holds its inputs, as one that is given them."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        vars(self.model).update(zip(self.names, inputs, strict=True))
        return self.model()


class Masker(nn.Module):
    """Gives a mask for each of 100 spectra, with two GRU layers."""

    def __init__(self, batch: int, hidden: int) -> None:
        super().__init__()
        self.gru, self.mask = nn.GRU(257, hidden, 2, batch_first=True), nn.Linear(hidden, 257)
        self.spectra = torch.rand(batch, 100, 257)

    def forward(self) -> Tensor:
        return self.mask(self.gru(self.spectra)[0]).sigmoid()


class Transformer(nn.Module):
    """Two encoder layers on 128 tokens: nothing recurrent."""

    def __init__(self, batch: int, hidden: int) -> None:
        super().__init__()
        layer = partial(
            nn.TransformerEncoderLayer, hidden, 4, 4 * hidden, activation="gelu", batch_first=True
        )
        self.layers, self.tokens = nn.Sequential(layer(), layer()), torch.randn(batch, 128, hidden)

    def forward(self) -> Tensor:
        return self.layers(self.tokens)


class Reader(nn.Module):
    """Reads a line of text: convolutions over the image, and then a small LSTM."""

    def __init__(self, batch: int, hidden: int) -> None:
        super().__init__()
        blocks = [(nn.Conv2d(i, 64, 3, (2, 1), 1), nn.ReLU()) for i in (3, 64, 64, 64)]
        self.features = nn.Sequential(*(layer for block in blocks for layer in block))
        self.lstm, self.letters = nn.LSTM(64, hidden), nn.Linear(hidden, 40)
        self.image = torch.randn(batch, 3, 64, 128)

    def forward(self) -> Tensor:
        return self.letters(self.lstm(self.features(self.image).mean(2).permute(2, 0, 1))[0])


def exported(
    cls: type[nn.Module], batch: int, size: int, names: list[str], folder: Path
) -> tuple[Path, Feed]:
    torch.manual_seed(0)
    model, path = cls(batch, size), folder / "model.onnx"
    inputs = tuple(getattr(model, name) for name in names)
    free = {name: {0: "batch"} for name in names}
    torch.onnx.export(
        Fed(model, names).eval(), inputs, path, input_names=names, dynamic_axes=free, dynamo=False
    )
    return path, {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}


def silero(streams: int, _: Path) -> tuple[Path, Feed]:
    sound = np.random.default_rng(0).standard_normal((streams, 576), np.float32) / 10
    feed = {"input": sound, "state": np.zeros((2, streams, 128), np.float32), "sr": np.array(16000)}
    return data_file("silero-vad", "silero_vad/data/silero_vad.onnx"), feed


def piper(times: int, _: Path) -> tuple[Path, Feed]:
    """A sentence so many times over, with the noise off."""
    path, numbers = speak.download_voice()
    return path, speak.inputs_for(speak.PHONEMES * times, numbers)


def kokoro(times: int, _: Path) -> tuple[Path, Feed]:
    """Made-up phonemes in a made-up voice: about a second of sound, so many times over."""
    from huggingface_hub import hf_hub_download

    random = np.random.default_rng(0)
    tokens, style = [0, *random.integers(43, 70, 14 * times), 0], random.normal(0, 0.1, (1, 256))
    feed = {
        "input_ids": np.array([tokens]),
        "style": style.astype(np.float32),
        "speed": np.ones(1, np.float32),
    }
    return Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")), feed


Cases = dict[str, Callable[[Path], tuple[Path, Feed]]]


def convolutional(times: int) -> Cases:
    """Published models with 1-D convolutions, on inputs of so many times their usual length."""
    return {
        "EnCodec": partial(exported, published_models.EnCodec, 1, 225 * times, ["sound"]),
        "Demucs": partial(exported, published_models.Demucs, 1, 187 * times, ["sound"]),
        "Kokoro's text": partial(
            exported, published_models.KokoroText, 1, 100 * times, ["phonemes", "lengths"]
        ),
        "PyanNet": partial(exported, published_models.PyanNet, 1, 589 * times, ["sound"]),
        "Piper": partial(piper, times),
        "Kokoro": partial(kokoro, times),
    }


GROUPS: dict[str, Cases] = {
    "convolutional": convolutional(1),
    "long": convolutional(10),
    "recurrent": {
        "speaker, N=1": partial(exported, torch_models.Speaker, 1, 256, ["spectra"]),
        "speaker, N=16": partial(exported, torch_models.Speaker, 16, 256, ["spectra"]),
        "tagger, N=1": partial(exported, torch_models.Tagger, 1, 256, ["words", "lengths"]),
        "tagger, N=32": partial(exported, torch_models.Tagger, 32, 256, ["words", "lengths"]),
        "GRU masker, N=1": partial(exported, Masker, 1, 256, ["spectra"]),
        "GRU masker, N=16": partial(exported, Masker, 16, 256, ["spectra"]),
    },
    "silero": {"silero, N=1": partial(silero, 1), "silero, N=64": partial(silero, 64)},
    "other": {
        "transformer, N=1": partial(exported, Transformer, 1, 256, ["tokens"]),
        "transformer, N=8": partial(exported, Transformer, 8, 256, ["tokens"]),
        "line reader, N=1": partial(exported, Reader, 1, 48, ["image"]),
        "EasyOCR": partial(exported, published_models.EasyOCR, 1, 127, ["lines"]),
        "Open-Unmix": partial(exported, published_models.OpenUnmix, 1, 260, ["mixture"]),
    },
}


def print_peaks(title: str, path: Path, feed: Feed, precisions: list[str], folder: Path) -> None:
    """Each session runs in a process of its own."""
    np.savez(folder / "feed.npz", **feed)
    command = [sys.executable, Path(__file__).with_name("onnx_peak.py"), path, folder / "feed.npz"]
    figures = []
    for name in PLAIN, *precisions:
        peak, added = map(int, subprocess.check_output([*command, name]).split())
        figures.append(f"{name} {peak / 1e6:5.0f} MB, of which the runs add {added / 1e6:4.0f}")
    print(f"{title:17}", *figures, sep="  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--groups", nargs="+", choices=GROUPS, default=[name for name in GROUPS if name != "long"]
    )
    parser.add_argument("--memory", action="store_true", help="give the peak memory of a run, not its time")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--precisions", nargs="+", default=["float32", "int16", "int8"])
    parser.add_argument("--time", type=float, default=0.3, help="seconds for each figure")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # the exporter's
    # The exporter lacks Tensor.mT, which the published models use on three axes.
    torch.onnx.register_custom_op_symbolic("aten::mT", lambda g, x: g.op("Transpose", x, perm_i=[0, 2, 1]), 9)
    logging.disable(logging.WARNING)  # the quantiser's

    for group in args.groups:
        speedups = defaultdict(list)
        for title, make in GROUPS[group].items():
            with tempfile.TemporaryDirectory() as folder:
                path, feed = make(Path(folder))
                if args.memory:
                    print_peaks(title, path, feed, args.precisions, Path(folder))
                    continue
                quantized = (
                    Path(folder, "int8.onnx") if group == "recurrent" and "int8" in args.precisions else None
                )
                if quantized:
                    quantize_dynamic(path, quantized)
                for threads in args.threads:
                    sessions = sessions_for(path, threads, args.precisions)
                    if quantized:
                        sessions[THEIR_INT8] = onnxruntime.InferenceSession(quantized, options_for(threads))
                    plain, *rows = compare(sessions, feed, threads, args.time, args.rounds)
                    figures = (
                        f"{row.name} {row.speedup:5.2f}x, off by {row.difference or 0:.0e} {row.change}"
                        for row in rows
                    )
                    print(
                        f"{title:17} {threads} threads  {PLAIN} {duration(plain.seconds):>10} ",
                        *figures,
                        sep="  ",
                    )
                    for row in rows:
                        speedups[row.name, threads].append(row.speedup)
        for (name, threads), all_ in sorted(speedups.items()):
            mean = statistics.geometric_mean(all_)
            print(f"{group}, {name}, {threads} threads: mean {mean:.2f}x, worst {min(all_):.2f}x", flush=True)


if __name__ == "__main__":
    main()
