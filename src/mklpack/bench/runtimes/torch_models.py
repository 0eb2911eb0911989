"""Whole PyTorch models of the kinds that people run, with random weights.

Each is made from a batch size and a hidden size, and holds its own inputs. Calling one gives a tensor to
check. A model that is trained gives its loss, or else the loss is its output's mean square.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from mklpack.bench.cases import FAMILIES, LEARNING_RATE, Arrays, Case
from mklpack.bench.runtimes import Call


class Speaker(nn.Module):
    """Embeds 1.6 seconds of mel spectra."""

    def __init__(self, batch: int, hidden: int) -> None:
        super().__init__()
        self.encoder = nn.LSTM(40, hidden, num_layers=3, batch_first=True)
        self.embedding = nn.Linear(hidden, hidden)
        self.spectra = nn.Buffer(torch.rand(batch, 160, 40) / 20)

    def forward(self) -> Tensor:
        _, (h, _) = self.encoder(self.spectra)
        return functional.normalize(torch.relu(self.embedding(h[-1])))


class Tagger(nn.Module):
    """Labels the words of packed sentences, which have 5 to 50 words, or 20 if there is only one."""

    def __init__(self, batch: int, hidden: int) -> None:
        super().__init__()
        self.vectors = nn.Embedding(20_000, 128)
        self.context = nn.LSTM(128, hidden, num_layers=2, batch_first=True, bidirectional=True)
        self.labels = nn.Linear(2 * hidden, 17)
        self.lengths = torch.tensor([20]) if batch == 1 else torch.randint(5, 51, (batch,))
        self.words = torch.randint(20_000, (batch, int(self.lengths.max())))

    def forward(self) -> Any:
        vectors = self.vectors(self.words)
        y, _ = self.context(pack_padded_sequence(vectors, self.lengths, True, enforce_sorted=False))
        return self.labels(pad_packed_sequence(y, batch_first=True)[0])


class HalfBlock(nn.Module):
    """Runs along the third axis of (batch, channels, a, b), and exchanges a and b for the next one."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(channels, hidden, batch_first=True, bidirectional=True)
        self.back = nn.Linear(2 * hidden, channels)
        self.norm = nn.GroupNorm(1, channels)

    def forward(self, x: Tensor) -> Any:
        rows = x.transpose(1, 3)
        update = self.back(self.lstm(rows.flatten(0, 1))[0]).view(rows.shape).transpose(1, 3)
        return (x + self.norm(update)).mT


class Separator(nn.Module):
    """Splits a second of sound in two with a dual-path RNN, between whose LSTMs PyTorch's threads work."""

    CHANNELS, CHUNK = 64, 50

    def __init__(self, batch: int, hidden: int) -> None:
        super().__init__()
        self.analysis = nn.Conv1d(1, self.CHANNELS, 16, stride=8)
        self.blocks = nn.Sequential(*(HalfBlock(self.CHANNELS, hidden) for _ in range(6)))
        self.masks = nn.Conv1d(self.CHANNELS, 2 * self.CHANNELS, 1)
        self.synthesis = nn.ConvTranspose1d(self.CHANNELS, 1, 16, stride=8)
        self.sound = nn.Buffer(torch.randn(batch, 1, 8008))

    def forward(self) -> Any:
        frames = torch.relu(self.analysis(self.sound))
        window, hop = (self.CHUNK, 1), (self.CHUNK // 2, 1)
        chunks = functional.unfold(frames.unsqueeze(3), window, stride=hop)
        chunks = self.blocks(chunks.view(len(frames), self.CHANNELS, self.CHUNK, -1)).flatten(1, 2)
        joined = functional.fold(chunks, (frames.shape[2], 1), window, stride=hop).squeeze(3)
        masks = torch.sigmoid(self.masks(joined)).view(len(frames), 2, self.CHANNELS, -1)
        return self.synthesis((masks * frames.unsqueeze(1)).flatten(0, 1))


class Denoiser(nn.Module):
    """Masks a spectrum and then a learned basis, for fifty frames. Each frame is a call of one step."""

    def __init__(self, kind: type[nn.LSTM | nn.GRU], batch: int, hidden: int) -> None:
        super().__init__()
        self.spectral, self.spectral_mask = kind(257, hidden, num_layers=2), nn.Linear(hidden, 257)
        self.analysis, self.norm = nn.Linear(512, 256, bias=False), nn.LayerNorm(256)
        self.learned, self.learned_mask = kind(256, hidden, num_layers=2), nn.Linear(hidden, 256)
        self.synthesis = nn.Linear(256, 512, bias=False)
        self.frames = nn.Buffer(torch.randn(50, batch, 512) / 10)

    def forward(self) -> Tensor:
        spectral_state = learned_state = None
        cleaned = []
        for frame in torch.split(self.frames, 1):
            bins = torch.fft.rfft(frame)
            h, spectral_state = self.spectral(torch.abs(bins), spectral_state)
            basis = self.analysis(torch.fft.irfft(bins * torch.sigmoid(self.spectral_mask(h))))
            h, learned_state = self.learned(self.norm(basis), learned_state)
            cleaned.append(self.synthesis(basis * torch.sigmoid(self.learned_mask(h))))
        return torch.cat(cleaned)


class Decoder(nn.Module):
    """Says thirty frames of speech, with two LSTM cells and additive attention to 80 encoded letters."""

    def __init__(self, batch: int, hidden: int) -> None:
        super().__init__()
        self.bottleneck = nn.Sequential(nn.Linear(80, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
        self.reader, self.speaker = nn.LSTMCell(512, hidden), nn.LSTMCell(hidden + 256, hidden)
        self.queries, self.keys, self.energy = nn.Linear(hidden, 128), nn.Linear(256, 128), nn.Linear(128, 1)
        self.spectrum = nn.Linear(hidden + 256, 80)
        self.letters = nn.Buffer(torch.randn(batch, 80, 256))

    def forward(self) -> Tensor:
        letters = self.letters
        keys = self.keys(letters)
        frames, glimpse = [letters.new_zeros(len(letters), 80)], letters.new_zeros(len(letters), 256)
        reading = speaking = None
        for _ in range(30):
            reading = self.reader(torch.cat((self.bottleneck(frames[-1]), glimpse), dim=1), reading)
            energies = self.energy(torch.tanh(keys + self.queries(reading[0]).unsqueeze(1)))
            glimpse = torch.matmul(torch.softmax(energies, dim=1).mT, letters).squeeze(1)
            speaking = self.speaker(torch.cat((reading[0], glimpse), dim=1), speaking)
            frames.append(self.spectrum(torch.cat((speaking[0], glimpse), dim=1)))
        return torch.stack(frames[1:])


class WordModel(nn.Module):
    """Predicts 35 words out of 10,000. The LSTM is a small part of its time."""

    def __init__(self, batch: int, hidden: int) -> None:
        super().__init__()
        self.vectors = nn.Embedding(10_000, hidden)
        self.context = nn.LSTM(hidden, hidden, num_layers=2)
        self.scores = nn.Linear(hidden, 10_000)
        self.text = torch.randint(10_000, (36, batch))

    def forward(self) -> Tensor:
        scores = self.scores(self.context(self.vectors(self.text[:-1]))[0])
        return functional.cross_entropy(scores.flatten(0, 1), self.text[1:].flatten())


class Forecaster(nn.Module):
    """Predicts one number from a year of daily readings."""

    def __init__(self, kind: type[nn.LSTM | nn.GRU], batch: int, hidden: int) -> None:
        super().__init__()
        self.history, self.forecast = kind(32, hidden, batch_first=True), nn.Linear(hidden, 1)
        self.readings = nn.Buffer(torch.randn(batch, 365, 32))
        self.outcomes = nn.Buffer(torch.randn(batch, 1))

    def forward(self) -> Tensor:
        y, _ = self.history(self.readings)
        return functional.mse_loss(self.forecast(y[:, -1]), self.outcomes)


class Policy(nn.Module):
    """Recurrent PPO: acts for 64 steps, and replays them to learn. A step is a call, as episodes may end."""

    def __init__(self, batch: int, hidden: int) -> None:
        super().__init__()
        self.senses = nn.Sequential(nn.Linear(32, hidden), nn.Tanh())
        self.memory = nn.LSTM(hidden, hidden)
        self.actor, self.critic = nn.Linear(hidden, 6), nn.Linear(hidden, 1)
        self.observations = nn.Buffer(torch.randn(64, batch, 32))
        self.ended = nn.Buffer((torch.rand(64, batch) < 0.03).float())
        self.actions = torch.randint(6, (64, batch, 1))
        self.returns = nn.Buffer(torch.randn(64, batch, 1))

    def step(self, features: Tensor, ended: Tensor, state: Any) -> Any:
        carried = (1 - ended).view(1, -1, 1)
        y, state = self.memory(features.unsqueeze(0), (state[0] * carried, state[1] * carried))
        return y[0], state

    def blank(self) -> tuple[Tensor, Tensor]:
        zeros = self.ended.new_zeros(1, self.ended.shape[1], self.memory.hidden_size)
        return zeros, zeros

    def act(self) -> Tensor:
        state, choices = self.blank(), []
        for observation, ended in zip(self.observations, self.ended, strict=True):
            h, state = self.step(self.senses(observation), ended, state)
            choices.append(torch.log_softmax(self.actor(h), dim=-1))
        return torch.stack(choices)

    def replay(self, features: Tensor) -> Tensor:
        state, outputs = self.blank(), []
        for row, ended in zip(features, self.ended, strict=True):
            h, state = self.step(row, ended, state)
            outputs.append(h)
        return torch.stack(outputs)

    def forward(self) -> Tensor:
        with torch.no_grad():
            before = self.act()
        h = self.replay(self.senses(self.observations))
        odds = torch.exp(torch.gather(torch.log_softmax(self.actor(h), dim=-1) - before, 2, self.actions))
        return functional.mse_loss(self.critic(h), self.returns) - torch.mean(odds * self.returns)


MODELS: dict[str, Callable[[int, int], nn.Module]] = {
    "speaker": Speaker,
    "tagger": Tagger,
    "separator": Separator,
    "lstm-denoiser": partial(Denoiser, nn.LSTM),
    "gru-denoiser": partial(Denoiser, nn.GRU),
    "decoder": Decoder,
    "word-model": WordModel,
    "lstm-forecaster": partial(Forecaster, nn.LSTM),
    "gru-forecaster": partial(Forecaster, nn.GRU),
    "policy": Policy,
}


def make_model(case: Case) -> nn.Module:
    """The same weights and inputs in every process."""
    makers = importlib.import_module(f"{__package__}.{FAMILIES[case.family].models}").MODELS
    torch.manual_seed(0)
    model: nn.Module = makers[case.layer](*case.shape).train(case.mode == "training")
    for module in model.modules():
        if isinstance(module, nn.Dropout):  # whose masks would differ from those of the reference
            module.eval()
    return model


def call_model(model: nn.Module, case: Case) -> Call:
    """Inference, or a step of Adam."""
    torch.backends.mkldnn.enabled = True  # type: ignore[assignment]  # another case may have turned it off
    if case.mode == "inference":
        return Call(model, context=torch.inference_mode)
    optimiser = torch.optim.Adam(model.parameters(), LEARNING_RATE)

    def train() -> Any:
        optimiser.zero_grad()
        output = model()
        loss = output.square().mean() if output.dim() else output
        loss.backward()
        optimiser.step()
        return loss.detach()

    return Call(train, lambda loss: {"y": loss} | {name: p.grad for name, p in model.named_parameters()})


def reference(case: Case) -> Arrays:
    """The plain model's answer, in float64."""
    call = call_model(make_model(case).double(), case)
    with call.context():
        return {name: value.numpy() for name, value in call.answer(call.run()).items()}
