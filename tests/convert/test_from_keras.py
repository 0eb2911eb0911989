"""from_keras against Keras 3 itself, which runs on PyTorch here."""

import os
import pickle

import numpy as np
import pytest
import torch
from support import assert_close

import mklpack as mp
from mklpack.convert import from_keras

os.environ["KERAS_BACKEND"] = "torch"

import keras
from keras import layers

X = np.random.default_rng(0).standard_normal((2, 4, 3)).astype(np.float32)
EVERYTHING = {"return_sequences": True, "return_state": True}


def trained(layer, x=X):
    rng = np.random.default_rng(1)
    layer.build(x.shape)
    for weight in layer.weights:
        weight.assign(rng.uniform(0.2 if "variance" in weight.name else -0.7, 0.7, weight.shape))
    return layer


def run(layer, x=X, **options):
    return keras.tree.map_structure(keras.ops.convert_to_numpy, layer(x, **options))


RECURRENT = [
    (layers.SimpleRNN, {}),
    (layers.SimpleRNN, {"activation": None, "use_bias": False}),
    (layers.LSTM, {"dropout": 0.5, "recurrent_dropout": 0.5}),
    (layers.LSTM, {"activation": "leaky_relu", "recurrent_activation": "hard_sigmoid", "use_bias": False}),
    (layers.GRU, {}),
    (layers.GRU, {"reset_after": False, "activation": "elu"}),
]


@pytest.mark.parametrize(("cls", "options"), RECURRENT)
@pytest.mark.parametrize("direction", ["forward", "backward", "both"])
def test_recurrent(engine, cls, options, direction):
    source = cls(5, go_backwards=direction == "backward", **options, **EVERYTHING)
    source = trained(layers.Bidirectional(source) if direction == "both" else source)
    want, *states = run(source)
    y, state = from_keras(source)(X)
    assert_close(y, want, 1e-5)
    parts = np.stack(state, axis=1) if cls is layers.LSTM else state  # Keras: each direction's h, then its c
    assert_close(parts.reshape(-1, 2, 5), np.stack(states), 1e-5)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_a_mask_of_trailing_padding_is_lengths(engine):
    source = trained(layers.Bidirectional(layers.GRU(5, return_sequences=True)))
    lengths = np.array([2, 4])
    want = run(source, mask=keras.ops.convert_to_tensor(np.arange(4) < lengths[:, None]))
    assert_close(from_keras(source)(X, lengths=lengths)[0], want, 1e-5)


ACTIVATIONS = "linear relu tanh sigmoid hard_sigmoid swish softplus elu gelu leaky_relu"


@pytest.mark.parametrize("activation", ACTIVATIONS.split())
def test_dense(engine, activation):
    source = trained(layers.Dense(5, activation, use_bias=activation != "relu"))
    assert_close(from_keras(source)(3 * X), run(source, 3 * X), 1e-5)


@pytest.mark.parametrize(
    "activation",
    [
        *(getattr(keras.ops, name) for name in ACTIVATIONS.split()[1:]),
        *(torch.tanh, torch.sigmoid, torch.nn.functional.relu),
        *(layers.LeakyReLU(0.4), layers.ELU(0.5), layers.ReLU(), layers.ReLU(negative_slope=0.1)),
        layers.Activation("sigmoid"),
    ],
)
def test_activations_given_as_functions_or_layers(activation):
    source = trained(layers.Dense(5, activation))
    assert_close(from_keras(source)(3 * X), run(source, 3 * X), 1e-5)


@pytest.mark.parametrize(
    "make", [lambda: layers.Dense(5, "relu"), layers.BatchNormalization, lambda: layers.BatchNormalization(1)]
)
def test_time_distributed(make):
    source = trained(layers.TimeDistributed(make()))
    assert_close(from_keras(source)(X), run(source), 1e-5)


@pytest.mark.parametrize("cell", [layers.SimpleRNNCell, layers.LSTMCell, layers.GRUCell])
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("direction", ["forward", "backward", "both"])
def test_an_rnn_of_cells(cell, stacked, direction):
    cells = [cell(5), cell(5, use_bias=False), cell(5)] if stacked else cell(5, activation=keras.ops.tanh)
    source = layers.RNN(cells, return_sequences=True, go_backwards=direction == "backward")
    source = trained(layers.Bidirectional(source) if direction == "both" else source)
    y, _ = from_keras(source)(X)
    assert_close(y, run(source), 1e-5)


def unlike_cells(**options):
    cells = [layers.LSTMCell(5), layers.LSTMCell(2, use_bias=False), layers.GRUCell(4, "relu")]
    return layers.RNN(cells, return_sequences=True, **options)


@pytest.mark.parametrize("direction", ["forward", "backward", "both"])
def test_an_rnn_of_unlike_cells(direction):
    source = unlike_cells(go_backwards=direction == "backward")
    source = trained(layers.Bidirectional(source) if direction == "both" else source)
    y, _ = from_keras(source)(X)
    assert_close(y, run(source), 1e-5)


def test_wrappers_inside_wrappers():
    stack = layers.StackedRNNCells([layers.StackedRNNCells([layers.GRUCell(5)]), layers.GRUCell(5)])
    source = trained(layers.RNN(stack, return_sequences=True))
    for each in source, stack:
        assert_close(from_keras(each)(X)[0], run(source), 1e-5)
    source = trained(layers.TimeDistributed(layers.TimeDistributed(layers.Dense(5))), X[None])
    assert_close(from_keras(source)(X[None]), run(source, X[None]), 1e-5)


def test_a_chain_takes_lengths_and_carries_its_state():
    source = trained(unlike_cells(return_state=True))
    chain, (want, *states) = from_keras(source), run(source)
    assert_close(from_keras(source.cell.cells[0])(X)[0], chain[0](X)[0], 0)
    y, finals = chain(X[:, 2:], chain(X, lengths=[2, 2])[1])
    assert_close(y, want[:, 2:], 1e-5)
    for got, state in zip(keras.tree.flatten(finals), keras.tree.flatten(states), strict=True):
        assert_close(got[0], state, 1e-5)
    with pytest.raises(ValueError, match="state must have an entry for each of 3"):
        chain(X, finals[0])
    with pytest.raises(TypeError, match="state must be a tuple"):
        chain(X, finals[2])


def test_a_chain_is_pickled_and_saved(tmp_path):
    chain = from_keras(trained(unlike_cells()))
    mp.save(tmp_path / "chain", {"rnn": chain})
    for other in pickle.loads(pickle.dumps(chain)), mp.load(tmp_path / "chain")["rnn"]:
        assert_close(other(X)[0], chain(X)[0], 0)


def test_dense_with_lora(engine):
    source = trained(layers.Dense(5, lora_rank=2))
    assert_close(from_keras(source)(X), run(source), 1e-5)
    with pytest.raises(ValueError, match="LoRA factors"):
        from_keras(source).forward(X)


def test_float64_stays_float64():
    source = trained(layers.Dense(5, dtype="float64"))
    assert from_keras(source).dtype == np.float64


@pytest.mark.parametrize(
    "options",
    [{}, {"axis": 1, "epsilon": 0.1}, {"scale": False}, {"center": False}, {"scale": False, "center": False}],
)
def test_batch_normalization(engine, options):
    source = trained(layers.BatchNormalization(momentum=0.7, **options))
    layer = from_keras(source)
    assert_close(layer(X), run(source), 1e-5)
    assert_close(layer.forward(X)[0], run(source, training=True), 1e-5)
    assert_close(layer(X), run(source), 1e-5)  # on the updated statistics


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_going_backwards_over_padding(engine):
    source = trained(layers.LSTM(5, go_backwards=True, return_sequences=True))
    lengths = np.array([2, 4])
    want = run(source, mask=keras.ops.convert_to_tensor(np.arange(4) < lengths[:, None]))
    assert_close(from_keras(source)(X, lengths=lengths)[0], want, 1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.GRU(5, go_backwards=True, return_sequences=True),
        lambda: layers.BatchNormalization(center=False),
        lambda: layers.BatchNormalization(scale=False),
    ],
)
def test_a_step_of_training_is_that_of_keras(engine, make):
    source = trained(make())
    layer, want = from_keras(source), source(X, training=True)
    dy = np.random.default_rng(2).standard_normal(want.shape).astype(np.float32)
    want.backward(torch.from_numpy(dy))
    for weight in source.trainable_weights:
        weight.assign_sub(0.1 * weight.value.grad)
    gradients = layer.backward(layer.forward(X)[1], dy).params
    with layer.edit() as weights:
        for name, gradient in gradients.items():
            weights[name] -= 0.1 * gradient
    assert_close(keras.tree.flatten(layer(X))[0], run(source), 1e-5)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: layers.LSTM(5, dropout=0.2), "dropout=0.2"),
        (lambda: layers.Bidirectional(layers.GRU(5, recurrent_dropout=0.3)), "recurrent_dropout=0.3"),
        (lambda: layers.RNN([layers.GRUCell(5), layers.GRUCell(5, dropout=0.1)]), "dropout=0.1"),
        (lambda: layers.RNN([layers.GRUCell(5), layers.GRUCell(5, use_bias=False)]), "use_bias"),
        (lambda: layers.Bidirectional(layers.RNN([layers.GRUCell(5), layers.GRUCell(5)])), "own direction"),
        (lambda: layers.BatchNormalization(trainable=False), "use_global_stats"),
        (lambda: layers.BatchNormalization(renorm=True), "renormalisation"),
        (lambda: layers.TimeDistributed(layers.BatchNormalization()), "each step"),
    ],
)
def test_what_would_train_as_another_model_refuses_to(make, reason, tmp_path):
    if reason == "renormalisation" and not hasattr(layers.BatchNormalization(), "renorm"):
        pytest.skip("this Keras has no renormalisation")
    layer = from_keras(trained(make()))
    mp.save(tmp_path / "file", layer)
    for each in layer, pickle.loads(pickle.dumps(layer)), mp.load(tmp_path / "file"):
        with pytest.raises(ValueError, match=f"{reason}.*layer.options"):
            each.forward(X)
    twin = type(layer)(**layer.options)  # as the message advises
    twin.load_state_dict(layer.state_dict())
    np.testing.assert_equal(twin(X), layer(X))
    twin.forward(X)


class Residual(layers.Dense):
    def call(self, x):
        return x + super().call(x)


class LearnedStart(layers.GRUCell):
    def get_initial_state(self, batch_size=None):
        return [keras.ops.ones((batch_size, self.units))]


def quantised():
    layer = trained(layers.Dense(5))
    layer.quantize("int8")
    return layer


def mixed(backward):
    return trained(layers.Bidirectional(layers.GRU(5), backward_layer=backward))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: layers.LSTM(5, name="encoder"), ValueError, "'encoder'.*no weights"),
        (lambda: trained(layers.Dense(5, "selu")), ValueError, "selu"),
        (lambda: trained(layers.Dense(5, layers.ReLU(max_value=6))), ValueError, "ReLU"),
        (lambda: trained(layers.Dense(5, torch.nn.functional.gelu)), ValueError, "gelu"),
        (lambda: trained(layers.RNN(LearnedStart(5))), TypeError, "own get_initial_state"),
        (lambda: trained(layers.TimeDistributed(layers.Dropout(0.1))), TypeError, "got Dropout"),
        (lambda: trained(layers.Dense(5, "softmax")), ValueError, "apply mklpack.softmax"),
        (lambda: trained(layers.Bidirectional(layers.GRU(5), merge_mode="sum")), ValueError, "merge_mode"),
        (lambda: mixed(layers.GRU(5, activation="relu", go_backwards=True)), ValueError, "twin"),
        (lambda: mixed(layers.LSTM(5, go_backwards=True)), ValueError, "twin"),
        (quantised, ValueError, "quantised"),
        (lambda: trained(Residual(3)), TypeError, "own call"),
        (lambda: layers.Conv1D(5, 1), TypeError, "got Conv1D"),
    ],
)
def test_errors(make, error, message):
    source = make()
    with pytest.raises(error, match=message):
        from_keras(source)
