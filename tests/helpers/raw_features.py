"""Models whose products meet raw features in different ways. Each gives (module, inputs, names of those)."""

import io

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import nn

from mklpack.torch._dataflow.first_call import swap_with_products

LEVELS = torch.logspace(0, -5, 257)  # of a power spectrum that falls by 50 dB
MODELS = {}


class Net(nn.Module):
    """Named layers, and a function of (self, *inputs)."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def error(got, right):
    got, right = (np.asarray(each, np.float64) for each in (got, right))
    return np.linalg.norm(got - right) / np.linalg.norm(right)


def exported(model, inputs):
    file, names = io.BytesIO(), [f"input{index}" for index in range(len(inputs))]
    torch.onnx.export(model, inputs, file, input_names=names, dynamo=False)
    return onnx.load_from_string(file.getvalue()), {n: x.numpy() for n, x in zip(names, inputs, strict=True)}


def raw_in_pytorch(model, known=True):
    swaps = {name: swap for name, module in model.named_modules() if (swap := swap_with_products(module))}
    assert not known or None not in [swap.raw_input for swap in swaps.values()]
    return {name for name, swap in swaps.items() if swap.raw_input is not False}


def spectra(*shape):
    return torch.rand(*shape, 257) * LEVELS


def dense(inputs=256, bias=True):
    return nn.Linear(inputs, 256, bias)


def on_spectra():
    """A Linear with a normalisation folded into its weights."""
    layer = dense(257)
    layer.weight.data /= LEVELS
    return layer


def speech():
    """One layer says how long the output is, and another what is in it."""

    def forward(m, x):
        length = (m.durations(x.tanh()).abs().sum() * 100).ceil().long() % 1000
        return m.decoder(x.tanh())[:1].expand(length + 1, 256)

    torch.manual_seed(0)
    return Net(forward, durations=dense(), decoder=dense()), (torch.randn(64, 256),)


def case(name, raw):
    def register(make):
        def seeded():
            torch.manual_seed(0)
            return *make(), set(raw.split())

        MODELS[name] = seeded

    return register


@case("a spectrum", "first gru")
def _():
    layers = {"first": on_spectra(), "gru": nn.GRU(256, 128), "head": dense(128)}
    return Net(lambda m, x: m.head(m.gru(m.first(x))[0]), **layers), (spectra(6, 2),)


@case("a second input, late in the model", "first late")
def _():
    def forward(m, words, x):
        y = m.lstm(m.embedding(words))[0]
        return m.head((y + m.late(x.relu().clamp(min=1e-9))).tanh() + m.next(F.elu(m.first(x))))

    layers = {"embedding": nn.Embedding(9, 64), "lstm": nn.LSTM(64, 256), "head": dense(), "next": dense()}
    return Net(forward, first=on_spectra(), late=on_spectra(), **layers), (
        torch.randint(9, (6, 2)),
        spectra(6, 2),
    )


@case("a mask on a spectrum", "first second")
def _():
    def forward(m, x):
        return m.head(m.second(m.mask(m.first(x).relu()).sigmoid() * x).relu())

    layers = {"mask": nn.Linear(256, 257), "head": dense()}
    return Net(forward, first=on_spectra(), second=on_spectra(), **layers), (spectra(12),)


@case("a spectrum beside even features", "second")
def _():
    def forward(m, x, y):
        return m.head(F.gelu(m.second(torch.cat([x, m.first(y.tanh())], -1))))

    second = dense(257 + 256)
    second.weight.data[:, :257] /= LEVELS
    return Net(forward, first=dense(), second=second, head=dense()), (spectra(12), torch.randn(12, 256))


def _listener(prepare):
    def forward(m, samples):
        real, imaginary = m.fourier(prepare(samples)).transpose(1, 2).chunk(2, -1)
        return m.head(m.first((m.mel(real**2 + imaginary**2).relu() + 1e-6).log()).relu())

    fourier, mel = nn.Conv1d(1, 514, 512, 256, bias=False), nn.Linear(257, 128, bias=False)
    basis = torch.fft.rfft(torch.eye(512)).T * torch.hann_window(512)
    fourier.weight.data = torch.cat([basis.real, basis.imag])[:, None].contiguous()
    mel.weight.data = (1 - (torch.arange(257) / 2 - torch.arange(128)[:, None]).abs()).relu()
    wave = torch.randn(1, 1, 4096).cumsum(-1)
    model = Net(forward, fourier=fourier, mel=mel, first=dense(128), head=dense())
    return model, ((wave / wave.abs().max() * 30000).short(),)


@case("samples as whole numbers", "fourier mel first")
def _():
    return _listener(lambda samples: samples.float() / 32768)


@case("samples that are normalised", "fourier mel first")
def _():
    return _listener(lambda samples: F.instance_norm(samples.float()))


@case("a style", "style")
def _():
    def forward(m, x, style):
        scale, shift = m.style(style)[..., None].chunk(2, 1)
        x = (1 + scale) * F.instance_norm(x) + shift
        return m.conv(x + x.sin() ** 2)

    layers = {"style": dense(128, bias=False), "conv": nn.Conv1d(128, 128, 3)}
    return Net(forward, **layers), (torch.randn(2, 128, 20), torch.randn(2, 128))


@case("a norm spelled out", "")
def _():
    def forward(m, x):
        x = x + m.first(x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt())
        return m.head((x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True))

    return Net(forward, first=dense(), head=dense()), (torch.randn(2, 6, 256),)


@case("a spectrum scaled by its peak", "first")
def _():
    model = Net(lambda m, x: m.head(m.first(x / x.max()).tanh()), first=on_spectra(), head=dense())
    return model, (spectra(12),)


@case("a padding mask and a setting", "")
def _():
    def forward(m, words, mask, gain):
        x = m.first(m.embedding(words) * mask[..., None].float())
        return m.head(x * gain[0])

    model = Net(forward, embedding=nn.Embedding(9, 256), first=dense(), head=dense())
    return model, (torch.randint(9, (2, 6)), torch.ones(2, 6, dtype=torch.int64), torch.ones(3))


@case("a convolution's cache", "first")
def _():
    def forward(m, x, cache):
        return m.second(torch.cat([cache, m.first(x).relu()], -1))

    layers = {"first": nn.Conv1d(128, 128, 1), "second": nn.Conv1d(128, 128, 3)}
    return Net(forward, **layers), (torch.randn(1, 128, 20), torch.rand(1, 128, 2))
