"""The trained g2p-en model, against PyTorch and the dictionary."""

import numpy as np
import pronounce
import pytest
import torch
from support import assert_close

WORDS = ["a", "of", "cat", "queue", "rhythm", "colonel", "frabjous", "antidisestablishmentarianism"]


class TorchPronouncer:
    """One word at a time, so that it shares no batching with the example."""

    def __init__(self, dtype):
        self.weights = {name: torch.tensor(w, dtype=dtype) for name, w in pronounce.load_weights().items()}
        self.encoder, self.decoder = (torch.nn.GRU(256, 256, dtype=dtype).requires_grad_(False) for _ in "ed")
        self.encoder.load_state_dict(pronounce.gru_weights(self.weights, "enc"))
        self.decoder.load_state_dict(pronounce.gru_weights(self.weights, "dec"))

    def encode(self, word):
        return self.encoder(self.weights["enc_emb"][pronounce.spell(word)])[1]

    def logits(self, phonemes, h):
        y, h = self.decoder(self.weights["dec_emb"][phonemes], h)
        return y, y @ self.weights["fc_w"].T + self.weights["fc_b"], h

    def say(self, word):
        h, phonemes = self.encode(word), [pronounce.START]
        while phonemes[-1] != pronounce.END:
            _, logits, h = self.logits(phonemes[-1:], h)
            phonemes.append(int(logits.argmax()))
        return [pronounce.PHONEMES[index] for index in phonemes[1:-1]]

    def trace(self, words, prompts):
        """The encoder's states, and the decoder's outputs and logits when it is fed each word's prompt."""
        states = [self.encode(word) for word in words]
        outputs, logits, _ = zip(*map(self.logits, prompts, states), strict=True)
        return [torch.cat(parts).numpy() for parts in (states, outputs, logits)]


@pytest.fixture(scope="module")
def dictionary():
    return pronounce.sample_dictionary()


@pytest.fixture(scope="module")
def torch_phonemes(dictionary):
    model = TorchPronouncer(torch.float32)
    return {word: model.say(word) for word in WORDS + list(dictionary)[:100]}


@pytest.fixture(scope="module")
def prompts(torch_phonemes):
    return [[pronounce.START, *map(pronounce.PHONEMES.index, said)] for said in torch_phonemes.values()]


@pytest.fixture(scope="module")
def torch_traces(torch_phonemes, prompts):
    return [TorchPronouncer(dtype).trace(torch_phonemes, prompts) for dtype in (torch.float32, torch.float64)]


def test_same_phonemes_as_pytorch(engine, torch_phonemes):
    assert pronounce.Pronouncer()(list(torch_phonemes)) == list(torch_phonemes.values())


def test_float32_error_is_near_pytorchs_own(engine, torch_phonemes, prompts, torch_traces):
    model = pronounce.Pronouncer()
    state = model.encode(list(torch_phonemes))
    offsets = np.cumsum([0, *map(len, prompts)])
    outputs, _ = model.decoder(model.phoneme_vectors[np.concatenate(prompts)], state, offsets=offsets)
    for ours, theirs, exact in zip((state[0], outputs, model.scorer(outputs)), *torch_traces, strict=True):
        their_error = np.abs(theirs - exact).max() / max(1, np.abs(exact).max())
        assert_close(ours, exact, max(1e-5, 4 * their_error))


def test_accuracy_and_what_quantizing_costs(best_engine, dictionary):
    accuracy = {
        precision: pronounce.accuracy(pronounce.Pronouncer(precision)(list(dictionary)), dictionary)
        for precision in ("float32", "int16", "bfloat16", "int8")
    }
    assert len(dictionary) >= 1000
    assert 0.66 <= accuracy["float32"] <= 0.71
    assert accuracy["bfloat16"] >= accuracy["float32"] - 0.01
    assert accuracy["int16"] >= accuracy["float32"] - 0.01
    assert accuracy["int8"] >= accuracy["float32"] - 0.01


def test_accuracy_counts_stress_and_any_listed_pronunciation():
    dictionary = {"a": [["AH0"], ["EY1"]], "oh": [["OW1"]]}
    assert pronounce.accuracy([["EY1"], ["OW0"]], dictionary) == 0.5


@pytest.mark.parametrize("precision", ["int16", "bfloat16", "int8"])
def test_precision_reaches_every_layer(precision):
    model = pronounce.Pronouncer(precision)
    assert {model.encoder.precision, model.decoder.precision, model.scorer.precision} == {precision}


@pytest.mark.parametrize("options", [[], ["--precision", "int8"]])
def test_words_on_the_command_line(options, capsys):
    pronounce.main(["Cat", "speed", *options])
    assert capsys.readouterr().out.splitlines() == ["cat    K AE1 T", "speed  S P IY1 D"]


@pytest.mark.parametrize("word", ["", "r2d2", "café", "two words"])
def test_a_word_outside_the_alphabet_is_refused(word, capsys):
    with pytest.raises(SystemExit, match="2"):
        pronounce.main([word])
    assert f"only the letters a to z, got {word!r}" in capsys.readouterr().err
