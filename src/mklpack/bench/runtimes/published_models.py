"""Published recurrent architectures at their own layer sizes, with random weights.

Each is made from a batch size and the number of steps that its recurrent layers take, and holds its input.
Where the original calls a function of `torch.nn.functional` and not a module, so does the model here.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class CausalConv(nn.Module):
    """Sees only the past, which is mirrored before the first sample."""

    def __init__(self, inputs: int, outputs: int, taps: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = weight_norm(nn.Conv1d(inputs, outputs, taps, stride))
        self.history = taps - stride

    def forward(self, x: Tensor) -> Any:
        return self.conv(functional.pad(x, (self.history, 0), mode="reflect"))


class CausalUpsampler(nn.Module):
    def __init__(self, inputs: int, outputs: int, factor: int) -> None:
        super().__init__()
        self.conv = weight_norm(nn.ConvTranspose1d(inputs, outputs, 2 * factor, factor))
        self.factor = factor

    def forward(self, x: Tensor) -> Any:
        return self.conv(x)[:, :, : x.shape[2] * self.factor]


class Bottleneck(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        narrow = channels // 2
        self.branch = nn.Sequential(
            nn.ELU(), CausalConv(channels, narrow, 3), nn.ELU(), CausalConv(narrow, channels, 1)
        )
        self.shortcut = CausalConv(channels, channels, 1)

    def forward(self, x: Tensor) -> Any:
        return self.shortcut(x) + self.branch(x)


class ResidualLSTM(nn.Module):
    """Two layers along the last axis of (batch, channels, time)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(channels, channels, num_layers=2)

    def forward(self, x: Tensor) -> Any:
        frames = x.movedim(2, 0)
        return (frames + self.lstm(frames)[0]).movedim(0, 2)


class EnCodec(nn.Module):
    """Meta's 24 kHz audio codec, without its quantiser. A step is 320 samples, and there are 7 at least."""

    FACTORS = (2, 4, 5, 8)

    def __init__(self, batch: int, steps: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(CausalConv(1, 32, 7))
        self.decoder = nn.Sequential(nn.ELU(), CausalConv(32, 1, 7))
        for level, factor in enumerate(self.FACTORS):
            fine, coarse = 32 << level, 64 << level
            self.encoder.extend([Bottleneck(fine), nn.ELU(), CausalConv(fine, coarse, 2 * factor, factor)])
            rising = nn.Sequential(nn.ELU(), CausalUpsampler(coarse, fine, factor), Bottleneck(fine))
            self.decoder = rising + self.decoder
        self.encoder.extend([ResidualLSTM(512), nn.ELU(), CausalConv(512, 128, 7)])
        self.decoder = nn.Sequential(CausalConv(128, 512, 7), ResidualLSTM(512)) + self.decoder
        self.sound = nn.Buffer(torch.randn(batch, 1, 320 * steps) / 10)

    def forward(self) -> Any:
        return self.decoder(self.encoder(self.sound))


class Demucs(nn.Module):
    """Meta's causal speech denoiser, dns48. It resamples to four times the rate; a step is 256 samples."""

    CHANNELS = (1, 48, 96, 192, 384, 768)
    ZERO_CROSSINGS = 56  # on each side of the resampling filter

    def __init__(self, batch: int, steps: int) -> None:
        super().__init__()
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        for fine, coarse in pairwise(self.CHANNELS):
            self.down.append(nn.Sequential(nn.Conv1d(fine, coarse, 8, 4), nn.ReLU(), *self.gate(coarse)))
            rising = nn.Sequential(*self.gate(coarse), nn.ConvTranspose1d(coarse, fine, 8, 4))
            self.up.append(rising if fine == 1 else rising.append(nn.ReLU()))
        self.lstm = nn.LSTM(768, 768, num_layers=2)
        between = torch.arange(-self.ZERO_CROSSINGS, self.ZERO_CROSSINGS) + 0.5
        window = torch.cos(torch.pi / 2 * between / self.ZERO_CROSSINGS).square()
        self.half_step = nn.Buffer((window * torch.sinc(between)).reshape(1, 1, -1))
        self.sound = nn.Buffer(torch.randn(batch, 1, 256 * steps + 341))

    @staticmethod
    def gate(channels: int) -> tuple[nn.Module, ...]:
        return nn.Conv1d(channels, 2 * channels, 1), nn.GLU(dim=1)

    def midpoints(self, x: Tensor) -> Tensor:
        """The signal half a sample before each sample, and after the last."""
        return functional.conv1d(x, self.half_step, padding=self.ZERO_CROSSINGS)

    def doubled(self, x: Tensor) -> Tensor:
        return torch.stack((x, self.midpoints(x)[:, :, 1:]), dim=3).flatten(2)

    def halved(self, x: Tensor) -> Tensor:
        return (x[:, :, 0::2] + self.midpoints(x[:, :, 1::2])[:, :, :-1]) / 2

    def forward(self) -> Tensor:
        level = self.sound.std(dim=2, keepdim=True)
        scales = [self.doubled(self.doubled(self.sound / (level + 1e-3)))]
        for block in self.down:
            scales.append(block(scales[-1]))
        x = self.lstm(scales[-1].movedim(2, 0))[0].movedim(0, 2)
        for block in reversed(self.up):
            x = block(x + scales.pop())
        return self.halved(self.halved(x)) * level


class ChannelNorm(nn.Module):
    """Layer norm over the channels of (batch, channels, time)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)

    def forward(self, x: Tensor) -> Any:
        return self.norm(x.transpose(1, 2)).transpose(1, 2)


class KokoroText(nn.Module):
    """The text encoder of Kokoro and StyleTTS 2. A step is a phoneme."""

    def __init__(self, batch: int, steps: int) -> None:
        super().__init__()
        self.vectors = nn.Embedding(178, 512)
        self.convolutions = nn.Sequential()
        for _ in range(3):
            convolution = weight_norm(nn.Conv1d(512, 512, 5, padding=2))
            self.convolutions.extend([convolution, ChannelNorm(512), nn.LeakyReLU(0.2), nn.Dropout(0.2)])
        self.lstm = nn.LSTM(512, 256, batch_first=True, bidirectional=True)
        self.phonemes, self.lengths = torch.randint(178, (batch, steps)), torch.full((batch,), steps)

    def forward(self) -> Tensor:
        x = self.convolutions(self.vectors(self.phonemes).transpose(1, 2)).transpose(1, 2)
        y, _ = self.lstm(pack_padded_sequence(x, self.lengths, batch_first=True, enforce_sorted=False))
        return pad_packed_sequence(y, batch_first=True)[0]


class PyanNet(nn.Module):
    """pyannote's segmentation-3.0, with free filters in place of SincNet's. A step is 270 samples."""

    def __init__(self, batch: int, steps: int) -> None:
        super().__init__()
        self.level = nn.InstanceNorm1d(1, affine=True)
        self.filters = nn.ModuleList(
            [nn.Conv1d(1, 80, 251, stride=10, bias=False), nn.Conv1d(80, 60, 5), nn.Conv1d(60, 60, 5)]
        )
        self.pool = nn.MaxPool1d(3)
        self.norms = nn.ModuleList(nn.InstanceNorm1d(channels, affine=True) for channels in (80, 60, 60))
        self.lstm = nn.LSTM(60, 128, num_layers=4, batch_first=True, bidirectional=True)
        self.hidden = nn.ModuleList([nn.Linear(256, 128), nn.Linear(128, 128)])
        self.speakers = nn.Linear(128, 7)
        self.sound = nn.Buffer(torch.randn(batch, 1, 270 * steps + 721))

    def forward(self) -> Tensor:
        x = self.level(self.sound)
        for depth, (filters, norm) in enumerate(zip(self.filters, self.norms, strict=True)):
            x = filters(x) if depth else torch.abs(filters(x))
            x = functional.leaky_relu(norm(self.pool(x)))
        x, _ = self.lstm(x.transpose(1, 2))
        for layer in self.hidden:
            x = functional.leaky_relu(layer(x))
        return torch.log_softmax(self.speakers(x), dim=2)


class EasyOCR(nn.Module):
    """EasyOCR's English recogniser of the second generation. A step is four columns of a line of text."""

    def __init__(self, batch: int, steps: int) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for inputs, outputs, pool in (
            (1, 32, (2, 2)),
            (32, 64, (2, 2)),
            (64, 128, None),
            (128, 128, (2, 1)),
            (128, 256, None),
            (256, 256, (2, 1)),
        ):
            normalised = outputs == 256
            self.features.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=not normalised))
            if normalised:
                self.features.append(nn.BatchNorm2d(outputs))
            self.features.append(nn.ReLU(inplace=True))
            if pool:
                self.features.append(nn.MaxPool2d(pool))
        self.features.extend([nn.Conv2d(256, 256, 2), nn.ReLU(inplace=True)])
        self.lstms = nn.ModuleList(nn.LSTM(256, 256, batch_first=True, bidirectional=True) for _ in range(2))
        self.joins = nn.ModuleList(nn.Linear(512, 256) for _ in range(2))
        self.characters = nn.Linear(256, 97)
        self.lines = nn.Buffer(torch.randn(batch, 1, 64, 4 * steps + 4))

    def forward(self) -> Any:
        x = self.features(self.lines).mean(dim=2).transpose(1, 2)
        for lstm, join in zip(self.lstms, self.joins, strict=True):
            x = join(lstm(x)[0])
        return self.characters(x)


class OpenUnmix(nn.Module):
    """Open-Unmix, for one source of a stereo recording. A step is a frame of the spectrogram."""

    BINS, HEARD_BINS = 2049, 1487  # it masks them all, from those below 16 kHz

    def __init__(self, batch: int, steps: int) -> None:
        super().__init__()
        self.narrow, self.narrow_norm = nn.Linear(2 * self.HEARD_BINS, 512, bias=False), nn.BatchNorm1d(512)
        self.lstm = nn.LSTM(512, 256, num_layers=3, bidirectional=True)
        self.join, self.join_norm = nn.Linear(1024, 512, bias=False), nn.BatchNorm1d(512)
        self.widen, self.widen_norm = nn.Linear(512, 2 * self.BINS, bias=False), nn.BatchNorm1d(2 * self.BINS)
        self.mixture = nn.Buffer(torch.rand(steps, batch, 2, self.BINS))

    def forward(self) -> Tensor:
        steps, batch = self.mixture.shape[:2]
        heard = self.mixture[..., : self.HEARD_BINS].reshape(steps * batch, -1)
        x = torch.tanh(self.narrow_norm(self.narrow(heard))).reshape(steps, batch, -1)
        x = torch.cat((x, self.lstm(x)[0]), dim=2).reshape(steps * batch, -1)
        mask = self.widen_norm(self.widen(functional.relu(self.join_norm(self.join(x)))))
        return functional.relu(mask).reshape(self.mixture.shape) * self.mixture


MODELS: dict[str, Callable[[int, int], nn.Module]] = {
    "encodec": EnCodec,
    "demucs": Demucs,
    "kokoro-text": KokoroText,
    "pyannet": PyanNet,
    "easyocr": EasyOCR,
    "open-unmix": OpenUnmix,
}
