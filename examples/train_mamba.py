"""Train a small Mamba on Hamlet, a character at a time, and let it go on from a prompt."""

import argparse
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from datafiles import read_hamlet
from rich.progress import track
from torch import Tensor, nn
from torch.nn import functional

from mklpack.torch import Mamba, Mamba2, accelerate

WIDTH, LAYERS = 96, 2
STEPS, BATCH_SIZE, RATE = 128, 8, 6e-3  # STEPS characters in a passage
TEMPERATURE = 0.7


@dataclass
class InferenceParams:
    """Where the mixers keep their states from one call to the next."""

    seqlen_offset: int = 0
    key_value_memory_dict: dict[int, Any] = field(default_factory=dict)


class LanguageModel(nn.Module):
    def __init__(self, alphabet: int, mamba2: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(alphabet, WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(LAYERS))
        self.mixers = nn.ModuleList(
            Mamba2(WIDTH, d_state=32, headdim=32, layer_idx=i) if mamba2 else Mamba(WIDTH, layer_idx=i)
            for i in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, alphabet))

    def forward(self, characters: Tensor, states: InferenceParams | None = None) -> Tensor:
        """(N, T) characters to (N, T, alphabet) scores for the one after each."""
        x = self.embedding(characters)
        for norm, mixer in zip(self.norms, self.mixers, strict=True):
            x = x + mixer(norm(x), inference_params=states)
        return self.head(x)

    def loss(self, passages: Tensor) -> Tensor:
        """In bits a character."""
        return functional.cross_entropy(
            self(passages[:, :-1]).flatten(0, 1), passages[:, 1:].flatten()
        ) / math.log(2)


def train(model: LanguageModel, text: Tensor, updates: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, updates)
    for _ in track(range(updates), "training"):
        starts = torch.randint(len(text) - STEPS, (BATCH_SIZE, 1))
        optimizer.zero_grad()
        model.loss(text[starts + torch.arange(STEPS + 1)]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()


@torch.no_grad()
def write(model: LanguageModel, prompt: Tensor, count: int) -> list[int]:
    """The prompt passes through in one call. Each new character then costs one step, whatever came before."""
    states, latest, written = InferenceParams(), prompt[None], []
    for _ in range(count):
        scores = model(latest, states)[:, -1]
        states.seqlen_offset += latest.shape[1]
        latest = torch.multinomial((scores / TEMPERATURE).softmax(1), 1)
        written.append(int(latest))
    return written


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--mamba2", action="store_true", help="use Mamba-2's layers")
    parser.add_argument("--prompt", default="To be, or not to ", help="default: %(default)r")
    args = parser.parse_args(argv)
    play = read_hamlet()
    alphabet, numbers = np.unique(list(play), return_inverse=True)
    if args.updates < 1:
        parser.error(f"--updates must be at least 1, got {args.updates}")
    if not args.prompt or not set(args.prompt) <= set(play):
        parser.error("--prompt must be one or more characters that are in the play")

    torch.manual_seed(0)
    training, held_out = torch.from_numpy(numbers).tensor_split([len(play) * 95 // 100])
    model = accelerate(LanguageModel(len(alphabet), args.mamba2))
    start = time.perf_counter()
    train(model, training, args.updates)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        print(f"held-out loss: {model.loss(held_out[None]):.3f} bits a character, after {seconds:.1f} s\n")
    prompt = torch.from_numpy(alphabet.searchsorted(list(args.prompt)))
    print(args.prompt + "".join(alphabet[write(model, prompt, 300)]))


if __name__ == "__main__":
    main()
