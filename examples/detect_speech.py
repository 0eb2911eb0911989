"""Find the speech in recordings, one 32 ms frame at a time, with Silero VAD.

OnnxDetector runs Silero's own ONNX file, which one line speeds up. SpeechDetector is built from layers.
"""

import argparse
import time
import wave
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from datafiles import data_file
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from safetensors.numpy import load_file

import mklpack as mp

Floats = NDArray[np.float32]

SAMPLE_RATE = 16_000
FRAME = 512  # samples that get one probability
MARGIN = 64  # the model also sees this many samples before a frame, and as many mirrored after it
THRESHOLD = 0.5
DEBIAN_RECORDINGS = Path("/usr/share/pocketsphinx/test/data")  # from pocketsphinx-testdata


class Convolution:
    """A convolution over time, as a Linear layer over gathered windows."""

    def __init__(self, weights: dict[str, Floats], stride: int, padding: int, activation: str | None) -> None:
        outputs, inputs, self.width = weights["weight"].shape
        self.stride = stride
        self.padding = np.zeros((padding, inputs), np.float32)
        self.linear = mp.Linear(
            inputs * self.width, outputs, "bias" in weights, activation=activation, flatten=True
        )
        self.linear.load_state_dict({**weights, "weight": weights["weight"].reshape(outputs, -1)})

    def __call__(self, x: Floats) -> Floats:
        """(steps, inputs) -> (windows, outputs)"""
        padded = np.concatenate([self.padding, x, self.padding])
        return self.linear(sliding_window_view(padded, self.width, axis=0)[:: self.stride])


def load_weights() -> dict[str, dict[str, Floats]]:
    """Layer name -> its state dict."""
    layers: dict[str, dict[str, Floats]] = {}
    for key, array in load_file(
        data_file("silero-vad", "silero_vad/data/silero_vad_16k.safetensors")
    ).items():
        layer, name = key.split(".")
        layers.setdefault(layer, {})[name] = array
    return layers


class OnnxDetector:
    """Silero's ONNX file, in ONNX Runtime."""

    def __init__(self, precision: str = "float32") -> None:
        path = data_file("silero-vad", "silero_vad/data/silero_vad.onnx")
        self.session = mp.onnx.accelerate(path, precision=precision)  # was onnxruntime.InferenceSession(path)

    def run(self, frames: Floats) -> NDArray[np.float64]:
        """The probability for each frame of a new recording."""
        windows = sliding_window_view(np.pad(frames.ravel(), (MARGIN, 0)), MARGIN + FRAME)[::FRAME]
        state, rate, probabilities = np.zeros((2, 1, 128), np.float32), np.array(SAMPLE_RATE), []
        for window in windows:
            probability, state = self.session.run(None, {"input": window[None], "state": state, "sr": rate})
            probabilities.append(probability.item())
        return np.array(probabilities)


class SpeechDetector:
    """A spectrum, four convolutions and an LSTM, which remembers the frames before."""

    def __init__(self, precision: str = "float32") -> None:
        weights = load_weights()
        self.fourier = Convolution(weights["stft_conv"], stride=128, padding=0, activation=None)
        self.encoder = [
            Convolution(weights[name], stride, padding=1, activation="relu")
            for name, stride in [("conv1", 1), ("conv2", 2), ("conv3", 2), ("conv4", 1)]
        ]
        self.head = Convolution(weights["final_conv"], stride=1, padding=0, activation="sigmoid")
        lstm = mp.LSTM(128, 128)
        lstm.load_state_dict({f"{name}_l0": array for name, array in weights["lstm_cell"].items()})
        if precision != "float32":
            lstm = lstm.quantize(precision)
            for convolution in [self.fourier, *self.encoder, self.head]:
                convolution.linear = convolution.linear.quantize(precision)
        self.lstm, self.stream = lstm, lstm.stream()
        self.previous = np.zeros(MARGIN, np.float32)

    def reset(self) -> None:
        """Forget what was heard, before another recording."""
        self.stream.reset()
        self.previous[:] = 0

    def step(self, frame: Floats) -> float:
        """The probability that the next FRAME samples, from -1 to 1, are speech."""
        return float(self.head(mp.relu(self.stream.step(self.encode(frame)))).item())

    def encode(self, frame: Floats) -> Floats:
        """The LSTM's input for the next frame."""
        samples = np.pad(np.concatenate([self.previous, frame]), (0, MARGIN), mode="reflect")
        self.previous[:] = frame[-MARGIN:]
        real, imaginary = np.split(self.fourier(samples[:, None]), 2, axis=1)
        x = np.hypot(real, imaginary)  # (4, 129), which the strides bring down to (1, 128)
        for convolution in self.encoder:
            x = convolution(x)
        return x

    def run(self, frames: Floats) -> NDArray[np.float64]:
        """The probability for each frame of a new recording."""
        self.reset()
        return np.array([self.step(frame) for frame in frames])


def read_frames(path: Path) -> Floats:
    """A WAV file as (frames, FRAME) samples, the last frame filled up with silence."""
    with wave.open(str(path)) as file:
        rate, channels, bits = file.getframerate(), file.getnchannels(), 8 * file.getsampwidth()
        if (rate, channels, bits) != (SAMPLE_RATE, 1, 16):
            raise ValueError(f"it has {rate} Hz, {channels} channel(s) and {bits} bits")
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
    if samples.size == 0:
        raise ValueError("it has no samples")
    return np.pad(samples, (0, -samples.size % FRAME)).reshape(-1, FRAME).astype(np.float32) / 2**15


def speech_spans(probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
    """(spans, 2): the seconds at which each run of speech frames starts and ends."""
    edges = np.flatnonzero(np.diff(probabilities >= THRESHOLD, prepend=False, append=False))
    return edges.reshape(-1, 2) * FRAME / SAMPLE_RATE


def show_change(probabilities: NDArray[np.float64], exact: NDArray[np.float64]) -> None:
    flipped = np.count_nonzero((probabilities >= THRESHOLD) != (exact >= THRESHOLD))
    print(f"largest change of a probability from float32: {np.abs(probabilities - exact).max():.4f}")
    print(f"frames whose decision flips: {flipped} of {len(exact):,}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "recordings",
        nargs="*",
        type=Path,
        help="16 kHz mono 16-bit WAV files (default: those of Debian's pocketsphinx-testdata)",
    )
    parser.add_argument(
        "--precision",
        choices=["float32", "int16", "bfloat16", "int8"],
        default="float32",
        help="a reduced one is also compared with float32 (default: %(default)s)",
    )
    parser.add_argument("--onnx", action="store_true", help="run the ONNX file, not the layers")
    args = parser.parse_args(argv)
    paths = args.recordings or sorted(DEBIAN_RECORDINGS.glob("*/*.wav"))
    if not paths:
        parser.error("name a recording, or install Debian's pocketsphinx-testdata")
    recordings = []
    for path in paths:
        try:
            recordings.append(read_frames(path))
        except (OSError, EOFError, ValueError, wave.Error) as error:
            parser.error(f"cannot read {path} as a 16 kHz mono 16-bit WAV file: {str(error) or 'too short'}")

    make_detector = OnnxDetector if args.onnx else SpeechDetector
    detector = make_detector(args.precision)
    start = time.perf_counter()
    results = [detector.run(frames) for frames in recordings]
    seconds = time.perf_counter() - start
    for path, result in zip(paths, results, strict=True):
        spans = [f"{begin:.2f}-{end:.2f} s" for begin, end in speech_spans(result)]
        print(f"{path.name}: {', '.join(spans) or 'no speech'}")
    probabilities = np.concatenate(results)
    print(f"speed: {seconds / len(probabilities) * 1e6:.0f} microseconds for each 32 ms frame")
    if args.precision != "float32":
        exact = make_detector()
        show_change(probabilities, np.concatenate([exact.run(frames) for frames in recordings]))


if __name__ == "__main__":
    main()
