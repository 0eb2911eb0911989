"""Train an LSTM from scratch to tell nine speakers apart in the Japanese Vowels recordings."""

import argparse
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from datafiles import data_file
from training import SGD, Floats, Integers, batches, cross_entropy

import mklpack as mp

FEATURES, HIDDEN, SPEAKERS = 12, 64, 9
EPOCHS, BATCH_SIZE = 30, 30
RATE, MOMENTUM = 0.1, 0.9


@dataclass
class Recordings:
    frames: Floats  # (N, T, FEATURES), padded to the longest recording
    lengths: Integers
    speakers: Integers  # from 0


def read_recordings(split: str) -> Recordings:
    """The "TRAIN" or "TEST" recordings, each of 7 to 29 frames."""
    path = data_file("aeon", f"aeon/datasets/data/JapaneseVowels/JapaneseVowels_{split}.ts")
    # After the header a line is one recording: a series for each feature, then the speaker.
    rows = [line.split(":") for line in path.read_text("utf-8").partition("@data")[2].split()]
    series = [np.loadtxt(row[:-1], delimiter=",").T for row in rows]
    lengths = np.array([len(recording) for recording in series])
    frames = np.zeros((len(rows), lengths.max(), FEATURES), np.float32)
    for padded, recording in zip(frames, series, strict=True):
        padded[: len(recording)] = recording
    return Recordings(frames, lengths, np.array([int(row[-1]) - 1 for row in rows]))


class SpeakerClassifier:
    """An LSTM reads a recording, and a Linear layer names the speaker from its final state."""

    def __init__(self, data: Recordings, rng: np.random.Generator) -> None:
        frames = data.frames[np.arange(data.frames.shape[1]) < data.lengths[:, None]]
        self.mean, self.deviation = frames.mean(axis=0), frames.std(axis=0)
        self.lstm = mp.LSTM(FEATURES, HIDDEN, batch_first=True, rng=rng)
        self.head = mp.Linear(HIDDEN, SPEAKERS, rng=rng)
        self.lstm_sgd = SGD(self.lstm, RATE, MOMENTUM)
        self.head_sgd = SGD(self.head, RATE, MOMENTUM)

    def standardize(self, frames: Floats) -> Floats:
        return (frames - self.mean) / self.deviation

    def learn(self, frames: Floats, lengths: Integers, speakers: Integers) -> None:
        (_, (h, _)), lstm_tape = self.lstm.forward(self.standardize(frames), lengths=lengths)
        logits, head_tape = self.head.forward(h[0])
        _, dlogits = cross_entropy(logits, speakers)
        head = self.head.backward(head_tape, dlogits)
        # Only the final h reaches the loss: neither the outputs nor the final c has a gradient.
        lstm = self.lstm.backward(lstm_tape, None, (head.input[None], None), input_grad=False)
        self.head_sgd.step(head.params)
        self.lstm_sgd.step(lstm.params)

    def accuracy(self, data: Recordings) -> float:
        _, (h, _) = self.lstm(self.standardize(data.frames), lengths=data.lengths)
        return float(np.mean(self.head(h[0]).argmax(axis=1) == data.speakers))


def train(data: Recordings, seed: int = 0) -> SpeakerClassifier:
    rng = np.random.default_rng(seed)
    model = SpeakerClassifier(data, rng)
    for rows in batches(len(data.speakers), BATCH_SIZE, EPOCHS, rng):
        model.learn(data.frames[rows], data.lengths[rows], data.speakers[rows])
    return model


def show_training() -> None:
    training, test = read_recordings("TRAIN"), read_recordings("TEST")
    start = time.perf_counter()
    model = train(training)
    seconds = time.perf_counter() - start
    count = len(training.speakers)
    print(f"test accuracy: {model.accuracy(test):.2%} of {len(test.speakers)} held-out recordings")
    print(f"speed: {EPOCHS * count / seconds:,.0f} recordings a second, {EPOCHS} epochs in {seconds:.2f} s")


def main(argv: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    show_training()


if __name__ == "__main__":
    main()
