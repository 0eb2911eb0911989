"""Run by check_installs.py in each environment: trains an LSTM on each backend, and prints JSON."""

import json

import numpy as np

import mklpack as mp


def plain_lstm(p: dict[str, np.ndarray], x: np.ndarray) -> np.ndarray:
    h = c = np.zeros((x.shape[1], p["weight_hh_l0"].shape[1]))
    outputs = []
    for step in x:
        gates = step @ p["weight_ih_l0"].T + p["bias_ih_l0"] + h @ p["weight_hh_l0"].T + p["bias_hh_l0"]
        i, f, _, o = np.split(1 / (1 + np.exp(-gates)), 4, axis=1)
        c = f * c + i * np.tanh(np.split(gates, 4, axis=1)[2])
        h = o * np.tanh(c)
        outputs.append(h)
    return np.array(outputs)


def check_lstm(backend: str) -> None:
    """The output against NumPy's, and the gradients against its slope in a random direction."""
    rng = np.random.default_rng(0)
    layer = mp.LSTM(9, 33, backend=backend, rng=rng)
    x, dy = rng.standard_normal((7, 5, 9)), rng.standard_normal((7, 5, 33))
    (y, _), tape = layer.forward(x)
    g = layer.backward(tape, dy)
    values = {"x": x, **layer.state_dict()}
    np.testing.assert_allclose(y, plain_lstm(values, x), atol=1e-5)
    for name, gradient in {"x": g.input, **g.params}.items():
        nudge = 1e-6 * rng.standard_normal(gradient.shape)
        ahead, behind = ({**values, name: values[name] + sign * nudge} for sign in (1, -1))
        change = plain_lstm(ahead, ahead["x"]) - plain_lstm(behind, behind["x"])
        np.testing.assert_allclose(np.sum(gradient * nudge), np.sum(change * dy) / 2, rtol=1e-3, err_msg=name)


info = mp.info()
working, refusal = [], None
for backend in ("native", "mkl"):
    try:
        check_lstm(backend)
        working.append(backend)
    except RuntimeError as error:
        refusal = str(error)
print(
    json.dumps({**info, "working": working, "refusal": refusal, "file": mp.__file__, "numpy": np.__version__})
)
