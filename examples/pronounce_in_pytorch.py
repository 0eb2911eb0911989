"""The trained model of pronounce.py as a PyTorch module, timed before and after `accelerate`."""

import copy
import time
from collections.abc import Callable

import pronounce
import torch
from torch import Tensor, nn

from mklpack.torch import accelerate

VARIANTS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "plain PyTorch": lambda model: model,
    "accelerate(model)": accelerate,
    "  frozen=True": lambda model: accelerate(model, frozen=True),
    '  precision="int16"': lambda model: accelerate(model, precision="int16"),
    '  precision="int8"': lambda model: accelerate(model, precision="int8"),
}
ROUNDS = 3


class Pronouncer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        weights = {name: torch.from_numpy(array) for name, array in pronounce.load_weights().items()}
        self.letters = nn.Embedding.from_pretrained(weights["enc_emb"])
        self.phonemes = nn.Embedding.from_pretrained(weights["dec_emb"])
        self.encoder, self.decoder = nn.GRU(256, 256), nn.GRUCell(256, 256)
        self.scorer = nn.Linear(256, len(pronounce.PHONEMES))
        self.encoder.load_state_dict(pronounce.gru_weights(weights, "enc"))
        decoder = pronounce.gru_weights(weights, "dec")
        self.decoder.load_state_dict({name.removesuffix("_l0"): value for name, value in decoder.items()})
        self.scorer.load_state_dict({"weight": weights["fc_w"], "bias": weights["fc_b"]})

    def forward(self, letters: Tensor) -> Tensor:
        """The scores of every phoneme, at each step of saying one word."""
        state = self.encoder(self.letters(letters))[1][0]
        phoneme, scores = torch.tensor(pronounce.START), []
        while phoneme != pronounce.END and len(scores) < pronounce.MAX_PHONEMES:
            state = self.decoder(self.phonemes(phoneme), state)
            scores.append(self.scorer(state))
            phoneme = scores[-1].argmax()
        return torch.stack(scores)


@torch.inference_mode()
def main(words: int = 200) -> None:
    spellings = [torch.tensor(pronounce.spell(word)) for word in pronounce.sample_dictionary(words)]
    original = Pronouncer().eval()
    models = {name: change(copy.deepcopy(original)) for name, change in VARIANTS.items()}
    times, scores = dict.fromkeys(models, float("inf")), {}
    for _ in range(ROUNDS):
        for name, model in models.items():
            start = time.perf_counter()
            scores[name] = [model(letters) for letters in spellings]
            times[name] = min(times[name], time.perf_counter() - start)

    print(f"{words} words, one at a time, on {torch.get_num_threads()} of PyTorch's threads")
    print(f"{'':20}{'time':>10}{'speed-up':>10}{'largest difference':>20}{'said the same':>15}")
    for name, seconds in times.items():
        # Once two decoders have said different things, their scores are no longer comparable.
        pairs = zip(scores[name], scores["plain PyTorch"], strict=True)
        same = [(a, b) for a, b in pairs if torch.equal(a.argmax(1), b.argmax(1))]
        difference = max((a - b).abs().max().item() for a, b in same)
        timing = f"{seconds * 1000:7.0f} ms{times['plain PyTorch'] / seconds:9.1f}x"
        print(f"{name:20}{timing}{difference:20.1e}{f'{len(same)} of {words}':>15}")


if __name__ == "__main__":
    main()
