"""Mamba and Mamba-2 as transformers builds them, with random weights. Each model holds its input."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import Mamba2Config, Mamba2Model, MambaConfig, MambaModel
from transformers.utils import logging
from transformers.utils.import_utils import is_mambapy_available

WORDS = 1000

logging.set_verbosity_error()  # type: ignore[no-untyped-call]  # it warns of having no GPU kernels


class Prompted(nn.Module):
    """The last hidden states for a batch of prompts."""

    def __init__(self, body: Any, batch: int, steps: int) -> None:
        super().__init__()
        self.body, self.prompts = body, torch.randint(WORDS, (batch, steps))
        nn.init.uniform_(body.norm_f.weight, 0.5, 1.5)  # with equal gains, the mean square has no gradient

    def train(self, mode: bool = True) -> Prompted:
        """Mamba's parallel scan is the faster of its two ways to train, and the slower way to infer."""
        for block in self.body.layers:
            block.mixer.use_mambapy = mode and is_mambapy_available()
        return super().train(mode)

    def forward(self) -> Any:
        return self.body(self.prompts, use_cache=False).last_hidden_state


def _settings(width: int, layers: int, states: int) -> dict[str, Any]:
    """Weights as large as mamba-ssm's. With transformers' 0.1, a wide layer amplifies each rounding."""
    sizes = {"vocab_size": WORDS, "hidden_size": width, "num_hidden_layers": layers, "state_size": states}
    return {**sizes, "initializer_range": (3 * width) ** -0.5}


def mamba(batch: int, steps: int, width: int, layers: int, states: int) -> Prompted:
    return Prompted(MambaModel(MambaConfig(**_settings(width, layers, states))), batch, steps)


def mamba2(batch: int, steps: int, width: int, layers: int, states: int) -> Prompted:
    """A head has half as many channels as each has states, as in the published models."""
    head = math.gcd(max(states // 2, 1), 2 * width)
    config = Mamba2Config(
        num_heads=2 * width // head, head_dim=head, n_groups=1, **_settings(width, layers, states)
    )
    return Prompted(Mamba2Model(config), batch, steps)


MODELS: dict[str, Callable[..., nn.Module]] = {"mamba": mamba, "mamba2": mamba2}
