"""The small Mamba learns, and writes."""

import re

import pytest
import torch
import train_mamba


@pytest.fixture(autouse=True)
def small(monkeypatch):
    for name, value in {"WIDTH": 32, "STEPS": 32, "LAYERS": 1}.items():
        monkeypatch.setattr(train_mamba, name, value)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("flags", [[], ["--mamba2"]])
def test_it_learns_more_than_how_common_each_character_is(flags, capsys):
    train_mamba.main(["--updates", "100", "--prompt", "Alas, ", *flags])
    loss, written = re.findall(r"held-out loss: (\S+).*?\n\n(.*)\n", capsys.readouterr().out, re.DOTALL)[0]
    shares = torch.tensor(list(train_mamba.read_hamlet().encode())).unique(return_counts=True)[1].double()
    shares /= shares.sum()
    assert float(loss) < -(shares * shares.log2()).sum() - 0.5
    assert written.startswith("Alas, ") and len(written) == 306


def test_a_prompt_outside_the_alphabet_is_refused(capsys):
    with pytest.raises(SystemExit):
        train_mamba.main(["--prompt", "\N{SNOWMAN}"])
    assert "--prompt must" in capsys.readouterr().err
