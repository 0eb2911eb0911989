"""Train a character model on Hamlet, with and without layer norm and recurrent dropout."""

import argparse
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from datafiles import read_hamlet
from matplotlib.figure import Figure
from rich.progress import Progress
from torch import Tensor, nn
from torch.nn import functional

import mklpack.torch

EMBEDDING, HIDDEN = 32, 192
STEPS, BATCH_SIZE, RATE = 64, 16, 4e-3  # STEPS characters in a passage
RECURRENT_DROPOUT = 0.1
SCORES = 20  # points on a curve
PLAIN, OURS, LOOP = "plain LSTM", "layer norm and recurrent dropout", "the same, as a PyTorch loop"

Curve = list[tuple[float, float]]  # seconds of training, and the held-out loss then


def read_play() -> tuple[Tensor, Tensor, int]:
    """The first 95% of the play and the rest, as numbers of characters, and the size of its alphabet."""
    text = read_hamlet()
    alphabet, numbers = np.unique(list(text), return_inverse=True)
    training, held_out = torch.from_numpy(numbers).tensor_split([len(text) * 95 // 100])
    return training, held_out, len(alphabet)


class LoopedLSTM(nn.Module):
    """What it takes to run a layer-norm LSTM with recurrent dropout in PyTorch alone."""

    def __init__(self, lstm: mklpack.torch.LSTM) -> None:
        super().__init__()
        self.weights = nn.ParameterDict({name.removesuffix("_l0"): p for name, p in lstm.named_parameters()})
        self.rate = lstm.recurrent_dropout

    def forward(self, x: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        w = dict(self.weights)

        def norm(name: str, values: Tensor) -> Tensor:
            return functional.layer_norm(values, values.shape[-1:], w[f"gain_{name}"], w[f"bias_{name}"])

        h = c = x.new_zeros(x.shape[1], HIDDEN)
        mask, outputs = functional.dropout(torch.ones_like(h), self.rate, self.training), []
        for from_x in norm("ih", functional.linear(x, w["weight_ih"])):
            i, f, g, o = (from_x + norm("hh", functional.linear(h * mask, w["weight_hh"]))).chunk(4, dim=1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * norm("cell", c).tanh()
            outputs.append(h)
        return torch.stack(outputs), (h, c)


class CharacterModel(nn.Module):
    def __init__(self, name: str, alphabet: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(alphabet, EMBEDDING), nn.Linear(HIDDEN, alphabet)
        options = {} if name == PLAIN else {"layer_norm": True, "recurrent_dropout": RECURRENT_DROPOUT}
        lstm = mklpack.torch.LSTM(EMBEDDING, HIDDEN, **options)
        self.lstm = LoopedLSTM(lstm) if name == LOOP else lstm

    def forward(self, text: Tensor, starts: Tensor) -> Tensor:
        """The loss of guessing each next character in the passages that begin there, in bits."""
        passages = text[starts + torch.arange(STEPS + 1)[:, None]]
        logits = self.head(self.lstm(self.embedding(passages[:-1]))[0])
        return functional.cross_entropy(logits.flatten(0, 1), passages[1:].flatten()) / math.log(2)

    @torch.no_grad()
    def score(self, text: Tensor) -> float:
        return float(self.eval()(text, torch.arange(0, len(text) - STEPS, STEPS)))


def train(name: str, updates: int) -> Curve:
    """Every model meets the same passages. The clock stops while it is scored."""
    training, held_out, alphabet = read_play()
    model = CharacterModel(name, alphabet)
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, updates)
    starts = np.random.default_rng(0).integers(len(training) - STEPS, size=(updates, BATCH_SIZE))
    curve, seconds = [], 0.0
    with Progress() as progress:
        task = progress.add_task(f"{name:32}", total=updates)
        for stretch in np.array_split(starts, min(SCORES, updates)):
            model.train()
            for batch in torch.from_numpy(stretch):
                began = time.perf_counter()
                optimizer.zero_grad()
                model(training, batch).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                seconds += time.perf_counter() - began
                progress.advance(task)
            curve.append((seconds, model.score(held_out)))
    print(f"held-out loss: {curve[-1][1]:.3f} bits a character, after {seconds:.1f} s")
    return curve


def plot_curves(curves: Mapping[str, Curve], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    panel = figure.subplots()
    for name, curve in curves.items():
        panel.plot(*zip(*curve, strict=True), marker=".", label=name if name == LOOP else f"mklpack, {name}")
    panel.set(xlabel="seconds of training, on one thread", ylabel="held-out loss, bits a character")
    panel.set_xlim(left=0)
    panel.grid(alpha=0.3)
    panel.legend()
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=600, help="of each model (default: %(default)s)")
    parser.add_argument("--plot", type=Path, default="characters-loss.png", help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.updates < 1:
        parser.error(f"--updates must be at least 1, got {args.updates}")
    torch.set_num_threads(1)
    curves = {name: train(name, args.updates) for name in (PLAIN, OURS, LOOP)}
    try:
        plot_curves(curves, args.plot)
    except (OSError, ValueError) as error:
        parser.error(f"--plot: {error}")
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
