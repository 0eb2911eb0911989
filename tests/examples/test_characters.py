"""The character model: its PyTorch loop is the same model, it learns, and the script draws its plot."""

import characters
import pytest
import torch
from matplotlib.image import imread
from support import assert_close


@pytest.fixture(autouse=True)
def small(monkeypatch):
    for name, value in {"HIDDEN": 48, "STEPS": 16, "SCORES": 2}.items():
        monkeypatch.setattr(characters, name, value)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_the_loop_is_the_same_model():
    text, _, alphabet = characters.read_play()
    ours, loop = (
        characters.CharacterModel(name, alphabet).eval() for name in (characters.OURS, characters.LOOP)
    )
    for model in ours, loop:
        model(text, torch.arange(4) * 1000).backward()
    assert ours.score(text[:500]) == pytest.approx(loop.score(text[:500]), abs=1e-5)
    assert_close(ours.lstm.weight_hh_l0.grad, loop.lstm.weights["weight_hh"].grad, 1e-5)


def test_it_learns_more_than_how_common_each_character_is():
    shares = characters.read_play()[1].unique(return_counts=True)[1].double()
    shares /= shares.sum()
    assert characters.train(characters.OURS, 150)[-1][1] < -(shares * shares.log2()).sum() - 0.5


def test_it_trains_three_models_and_saves_a_plot(tmp_path, capsys):
    characters.main(["--updates", "2", "--plot", str(tmp_path / "loss.png")])
    output = capsys.readouterr().out
    assert output.count("held-out loss") == output.count("100%") == 3
    assert imread(tmp_path / "loss.png").std() > 0
