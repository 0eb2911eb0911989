"""`convert` and `mklpack convert`: files that ONNX Runtime runs with our library alone."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.helper import make_node
from onnx_samples import FEEDS, WIDTH, answer, load_converted, product_in_both_branches, tagger, weights
from onnx_sessions import floats, model_of, operators, options_with, plain
from support import assert_close

import mklpack as mp
import mklpack.onnx as mo
from mklpack.__main__ import main
from mklpack.onnx import _library
from mklpack.onnx._graphs import tensors

TOLERANCES = {"float32": 1e-5, "int16": 1e-3, "bfloat16": 1e-2, "int8": 3e-2}


@pytest.fixture
def target(tmp_path):
    return tmp_path / "fast.onnx"


def ours_in(model):
    return [node for node in model.graph.node if node.domain == "ai.mklpack"]


def loads(model):
    return load_converted(model.SerializeToString())


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_converted_file_gives_the_originals_numbers(engine, precision, target):
    mo.convert(tagger(), target, precision=precision)
    assert {node.op_type for node in ours_in(onnx.load(target))} >= {"Recurrent", "Convolution", "Dense"}
    got = answer(load_converted(target))
    assert_close(got, answer(plain(tagger())), TOLERANCES[precision])
    assert_close(answer(mo.accelerate(target)), got, TOLERANCES[precision])
    assert_close(answer(load_converted(target.read_bytes(), threads=3)), got, 0)


@pytest.mark.parametrize(("precision", "most"), [("int16", 0.7), ("bfloat16", 0.7), ("int8", 0.4)])
def test_a_narrow_file_is_smaller(precision, most, target):
    mo.convert(tagger(), target, precision=precision)
    assert target.stat().st_size <= most * tagger().ByteSize()


def layer(kind):
    """One node, after an activation so that its input is not raw."""
    x, stored, attributes = floats(5, WIDTH), {"M": weights(WIDTH, 200)}, {}
    if kind == "Gemm":
        stored, attributes = {"M": weights(200, WIDTH)}, {"transB": 1}
    if kind == "GRU":
        stored = {"W": weights(2, 96, WIDTH), "R": weights(2, 96, 32)}
        x, attributes = floats(1, 5, WIDTH), {"hidden_size": 32, "direction": "bidirectional"}
    if kind in ("Conv", "ConvTranspose"):
        x, stored = floats(1, WIDTH, 4), {"F": weights(WIDTH, WIDTH, 3)}
    next(iter(stored.values())).flat[:WIDTH] = 0
    nodes = [make_node("Tanh", ["X"], ["T"]), make_node(kind, ["T", *stored], ["Y"], **attributes)]
    return model_of(nodes, stored, {"X": x}), {"X": x}


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
@pytest.mark.parametrize("kind", ["MatMul", "Gemm", "GRU"])
def test_stored_weights_are_rounded_only_once(kind, precision, target):
    model, feeds = layer(kind)
    mo.convert(model, target, precision=precision)
    assert target.stat().st_size < 0.6 * model.ByteSize()
    mp.set_backend("native")
    assert_close(
        answer(load_converted(target), feeds), answer(mo.accelerate(model, precision=precision), feeds), 1e-6
    )


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_a_file_adds_nothing_to_the_error_of_a_plan(kind, target):
    model, feeds = layer(kind)
    want = answer(plain(model), feeds)

    def error(session):
        return np.linalg.norm(answer(session, feeds) - want) / np.linalg.norm(want)

    mo.convert(model, target, precision={"": "int8"})
    assert error(load_converted(target)) < 1.1 * error(mo.accelerate(model, precision={"": "int8"})) + 3e-5
    mo.convert(model, target, precision="int8")
    assert error(load_converted(target)) < 2e-2
    assert target.stat().st_size < 0.3 * model.ByteSize()


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_a_file_that_has_room_keeps_a_convolution_accurate(precision, target):
    """It computes in more than was asked."""
    stored, feeds = {"F": weights(WIDTH, WIDTH, 3), "M": weights(400, 1000)}, {"X": floats(1, WIDTH, 400)}
    nodes = [
        make_node("Tanh", ["X"], ["T"]),
        make_node("Conv", ["T", "F"], ["Y"], pads=[1, 1]),
        make_node("MatMul", ["T", "M"], ["Z"]),
    ]
    model = model_of(nodes, stored, feeds)
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.helper.make_tensor_value_info(name, 1, None) for name in "YZ")
    mo.convert(model, target, precision=precision)
    assert target.stat().st_size < (0.4 if precision == "int8" else 0.51) * model.ByteSize()
    want = answer(plain(model), feeds)
    assert np.linalg.norm(answer(load_converted(target), feeds) - want) < 5e-4 * np.linalg.norm(want)


@pytest.mark.parametrize("form", ["bytes", "external data", "format 3"])
def test_an_int8_file_rounds_no_more_of_what_it_leaves_than_it_must(form, target):
    stored = {
        "table": floats(500, 32),
        **{f"K{n}": floats(32, 32, 3, 3, seed=n, scale=0.06) for n in range(6)},
    }
    nodes = [make_node("Gather", ["table", "X"], ["e"]), make_node("Tanh", ["e"], ["y0"])]
    nodes += [
        make_node("Conv", [f"y{n}", f"K{n}"], [f"y{n + 1}" if n < 5 else "Y"], pads=[1] * 4) for n in range(6)
    ]
    feeds = {"X": np.arange(96).reshape(1, 32, 3)}
    source = model = model_of(nodes, stored, feeds)
    if form == "format 3":  # in which each initializer is listed as an input
        model.ir_version = 3
        model.graph.input.extend(onnx.helper.make_tensor_value_info(n, 1, stored[n].shape) for n in stored)
    size, want = model.ByteSize(), answer(plain(model), feeds)
    if form == "external data":
        onnx.save(model, source := target.with_name("model.onnx"), save_as_external_data=True)
    with pytest.warns(UserWarning, match="swapped no node"):
        mo.convert(source, target, precision="int8")
    assert 0.36 * size < target.stat().st_size <= 0.4 * size
    assert np.linalg.norm(answer(plain(target), feeds) - want) < 2e-2 * np.linalg.norm(want)


def test_an_int8_file_keeps_the_weights_that_meet_raw_features(target):
    """A spectrum that falls by 50 dB, whose normalisation is folded into a product that is left."""
    model, scales = tagger(), np.logspace(0, -5, WIDTH, dtype=np.float32)
    feeds = {"spectrum": floats(12, WIDTH) * scales}
    stored = {"first": weights(8, WIDTH) / scales}
    nodes = [make_node("Gemm", ["spectrum", "first"], ["Z"], transB=1)]
    extra = model_of(nodes, stored, feeds).graph
    for field in "node", "initializer", "input":
        getattr(model.graph, field).extend(getattr(extra, field))
    model.graph.output.insert(0, onnx.helper.make_tensor_value_info("Z", 1, None))
    mo.convert(model, target, precision="int8")
    assert_close(answer(load_converted(target), FEEDS | feeds), answer(plain(model), FEEDS | feeds), 1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e38, 1e-42])
def test_weights_that_cannot_be_rounded(value, target):
    model, feeds = layer("Gemm")
    matrix = weights(200, WIDTH)
    matrix[7] = value
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(matrix, "M"))
    mo.convert(model, target, precision="int8")
    mp.set_backend("native")
    want = answer(mo.accelerate(model, precision="int8"), feeds)
    np.testing.assert_array_equal(answer(load_converted(target), feeds), want)


@pytest.mark.parametrize("reader", [None, "Dense", "Mul"], ids="and by {}".format)
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_weights_that_several_graphs_read_are_stored_once(precision, reader, target):
    model = product_in_both_branches()
    if reader == "Dense":
        model.graph.node.extend([make_node("MatMul", ["Y", "M"], ["p"]), make_node("Tanh", ["p"], ["Z"])])
    if reader == "Mul":
        model.graph.node.extend([make_node("ReduceMax", ["Y"], ["p"]), make_node("Mul", ["p", "M"], ["Z"])])
    model.graph.output[0].name = model.graph.node[-1].output[0]
    mo.convert(model, target, precision=precision)
    session = load_converted(target)
    assert operators(session).count("Dense") == 2 + (reader == "Dense")
    assert (
        target.stat().st_size < (0.35 if precision == "int8" and reader != "Mul" else 1.1) * model.ByteSize()
    )
    for which in True, False:
        feeds = FEEDS | {"which": np.array(which)}
        assert_close(answer(session, feeds), answer(plain(model), feeds), TOLERANCES[precision])


def test_an_int8_file_rounds_each_filter_that_it_leaves_by_its_own_size(target):
    model = tagger()
    model.graph.node.extend(
        [make_node("Unsqueeze", ["Y", "axis"], ["image"]), make_node("Conv", ["image", "K"], ["Z"])]
    )
    filters = weights(600, 1, 2, WIDTH) * np.logspace(-6, 0, 600, dtype=np.float32)[:, None, None, None]
    filters[0] = 0
    model.graph.initializer.append(numpy_helper.from_array(filters, "K"))
    model.graph.output.append(onnx.helper.make_tensor_value_info("Z", 1, None))
    mo.convert(model, target, precision="int8")
    assert target.stat().st_size < 0.4 * model.ByteSize()
    y, z = load_converted(target).run(None, FEEDS)
    want = np.einsum("nij,fij->nf", y.astype(float), filters[:, 0])
    half_steps = np.abs(filters).max(axis=(1, 2, 3)) / 127 / 2
    assert np.all(np.abs(z[:, :, 0, 0] - want) <= np.outer(np.abs(y).sum(axis=(1, 2)), half_steps))


def test_a_file_holds_nothing_of_the_machine_that_made_it(every_build, threads, target, files={}):  # noqa: B006
    mo.convert(tagger(), target, precision="int8")
    assert target.read_bytes() == files.setdefault("first", target.read_bytes())


def test_loading_needs_no_package_but_onnx_runtime(target):
    mo.convert(tagger(), target)
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["onnx", "onnx_ir", "torch"]))  # importing these now fails
import mklpack.onnx, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(mklpack.onnx.library_path())
onnxruntime.InferenceSession({str(target)!r}, options).run(None, {{"X": numpy.ones((1, 1, {WIDTH}), "f")}})
assert not mklpack._base.system.loaded_libraries("libmkl_rt", "mkl_rt")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


# ---- Writing ----


def test_a_model_too_large_for_one_file(target, monkeypatch):
    """Its second file goes with it, and an earlier one is removed."""
    want = answer(plain(tagger()))
    with monkeypatch.context() as patch:
        patch.setattr(tensors, "MOST_MESSAGE_BYTES", 1000)
        for precision in "int8", "float32":
            mo.convert(tagger(), target, precision=precision)
            (data,) = target.parent.glob("fast.onnx.*.data")
            assert target.stat().st_size < 20_000
            assert_close(answer(load_converted(target)), want, TOLERANCES[precision])
    data.write_bytes(data.read_bytes()[:-1] + b"x")
    with pytest.raises(Exception, match="is damaged"):
        load_converted(target)
    mo.convert(tagger(), target)
    assert list(target.parent.iterdir()) == [target]


def test_an_earlier_data_file_that_is_in_use_stays_until_the_next_time(target, monkeypatch):
    """Windows refuses to remove a mapped file. Wine does not, so the refusal is imitated."""
    earlier, unlink = target.with_name(f"{target.name}.{0:016x}.data"), Path.unlink
    earlier.touch()

    def unlink_unless_mapped(path, **keywords):
        if path == earlier:
            raise PermissionError(path)
        unlink(path, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", unlink_unless_mapped)
        mo.convert(tagger(), target)
    assert set(target.parent.iterdir()) == {target, earlier}
    mo.convert(tagger(), target)
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize("most_bytes", [1000, 2**30])
def test_a_failure_leaves_the_earlier_file_whole(target, most_bytes, monkeypatch):
    monkeypatch.setattr(tensors, "MOST_MESSAGE_BYTES", most_bytes)
    mo.convert(tagger(), target)
    before = {path: path.read_bytes() for path in target.parent.iterdir()}
    monkeypatch.setattr("onnx_ir.to_proto", lambda model: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        mo.convert(tagger(), target, precision="int8")
    assert {path: path.read_bytes() for path in target.parent.iterdir()} == before


def test_a_file_may_replace_its_original(target):
    onnx.save(tagger(), target)
    mo.convert(target, str(target))
    assert_close(answer(load_converted(target)), answer(plain(tagger())), 1e-5)
    with pytest.raises(ValueError, match="converted already"):
        mo.convert(target, target, precision="int8")
    with pytest.warns(UserWarning, match="precision has no effect"):
        mo.accelerate(target, precision="int8")


def test_bad_arguments_write_nothing(target):
    for arguments, precision, error, message in [
        ((3, target), None, TypeError, "path_or_model"),
        ((tagger(), 3), None, TypeError, "target"),
        ((tagger(), target.with_suffix(".ort")), None, ValueError, "must not end in .ort"),
        ((tagger(), target), "int4", ValueError, "precision"),
        ((tagger(), target), {"missing": "int8"}, ValueError, "matches no"),
        ((tagger(), target / "inside"), None, FileNotFoundError, "folder does not exist"),
        ((b"no model", target), None, Exception, "INVALID_PROTOBUF"),
    ]:
        with pytest.raises(error, match=message):
            mo.convert(*arguments, precision=precision)
    assert not list(target.parent.iterdir())


def test_a_model_with_nothing_to_swap(target):
    with pytest.warns(UserWarning, match="swapped no node"):
        mo.convert(model_of([make_node("Neg", ["X"], ["Y"])], {}, FEEDS), target)
    assert_close(answer(plain(target)), -FEEDS["X"], 0)


# ---- Reading ----


def test_a_newer_file(target):
    mo.convert(tagger(), target)
    model = onnx.load(target)
    next(each for each in ours_in(model)[0].attribute if each.name == "version").i += 1
    for load in loads, lambda model: mo.accelerate(model, options_with()):
        with pytest.raises(Exception, match="converted by a newer mklpack"):
            load(model)


def test_a_file_with_an_operator_of_a_newer_release(target):
    mo.convert(tagger(), target)
    model = onnx.load(target)
    ours_in(model)[0].op_type = "Novelty"
    with pytest.raises(Exception, match=r"converted by a newer mklpack.*Novelty"):
        mo.accelerate(model)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_flipped_bit_in_any_constant_is_damage(precision, target):
    mo.convert(tagger(), target, precision=precision)
    model, whole = onnx.load(target), load_converted(target)  # its packs must not hide the damage
    assert len(model.graph.initializer) == len(tagger().graph.initializer)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT64:
            continue  # ONNX Runtime may refuse another axis first
        before = tensor.raw_data
        for place in 0, len(before) // 2, len(before) - 1:
            tensor.raw_data = before[:place] + bytes([before[place] ^ 1]) + before[place + 1 :]
            with pytest.raises(Exception, match="is damaged"):
                loads(model)
        tensor.raw_data = before
    assert_close(answer(loads(model)), answer(whole), 0)


def changed_attributes(model):
    """Changes each attribute of our nodes in turn, and yields its name."""
    odd = {"i": [-1, 0, 1, 3, 2**40], "f": [np.nan, -1], "s": [b"gru", b"9 99", b"x" * 99]}
    for node in ours_in(model):
        for attribute in node.attribute:
            field = {attribute.INT: "i", attribute.FLOAT: "f", attribute.STRING: "s"}[attribute.type]
            before = getattr(attribute, field)
            for value in odd[field]:
                setattr(attribute, field, value)
                if value != before:
                    yield attribute.name
            setattr(attribute, field, before)


def test_a_changed_attribute_is_damage(target):
    mo.convert(tagger(), target, precision="int8")
    model = onnx.load(target)
    for name in changed_attributes(model):
        with pytest.raises(Exception, match="is damaged|newer" if name == "version" else "is damaged"):
            loads(model)


def test_a_cut_file_is_refused(target):
    mo.convert(tagger(), target, precision="int8")
    whole = target.read_bytes()
    for length in range(1, len(whole), len(whole) // 20):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            mo.accelerate(whole[:length], options_with())


def test_no_node_crashes_even_if_its_checksum_is_made_to_match(target):
    mo.convert(tagger(), target, precision="int8")
    model = onnx.load(target)
    model.graph.ClearField("value_info")

    def changed_inputs():
        for node in ours_in(model):
            for position, name in enumerate(node.input):
                for other in ["", *(tensor.name for tensor in model.graph.initializer), name]:
                    node.input[position] = other
                    yield

    def changed_headers():
        for tensor in [each for each in model.graph.initializer if each.data_type == onnx.TensorProto.UINT8]:
            before = tensor.raw_data
            for start, value in itertools.product(range(0, 64, 8), [-1, 0, 1, 3, 4, 2**62]):
                tensor.raw_data = before[:start] + np.int64(value).tobytes() + before[start + 8 :]
                yield
            tensor.raw_data = before

    outcomes = set()
    with _library.hosting("native", 1, lent=[]):  # under which no checksum is read
        for _ in itertools.chain(changed_attributes(model), changed_inputs(), changed_headers()):
            try:
                answer(loads(model))
                outcomes.add("ran")
            except Exception as error:
                outcomes.add("refused" if "ONNXRuntimeError" in str(error) else repr(error))
    assert outcomes == {"ran", "refused"}


def test_the_checksum_sees_each_bit_and_the_length():
    sums = {_library.checksum(bytes(length)) for length in range(130)}
    sums |= {_library.checksum((1 << bit).to_bytes(130, "little")) for bit in range(130 * 8)}
    assert len(sums) == 130 * 9


# ---- The command ----


def test_the_command(target, capsys):
    onnx.save(tagger(), original := target.with_name("model.onnx"))
    assert main(["convert", str(original), str(target), "--precision", "int8"]) == 0
    assert mo.library_path() in capsys.readouterr().out
    written = target.read_bytes()
    mo.convert(original, target, precision="int8")
    assert written == target.read_bytes()


@pytest.mark.parametrize("tolerance", [1e-6, 2e-3, 1e-1])
def test_the_command_keeps_to_a_tolerance(target, tolerance):
    onnx.save(tagger(), original := target.with_name("model.onnx"))
    feeds = {str(target.with_name(f"{n}.npz")): {"X": floats(n, 2, WIDTH)} for n in (3, 9)}
    for name, feed in feeds.items():
        np.savez(name, X=feed["X"].astype(float))
    assert main(["convert", str(original), str(target), f"--tolerance={tolerance}", "--inputs", *feeds]) == 0
    for feed in feeds.values():
        want = answer(plain(original), feed)
        assert np.linalg.norm(answer(load_converted(target), feed) - want) <= tolerance * np.linalg.norm(want)
    assert (target.stat().st_size < 0.9 * original.stat().st_size) == (tolerance > 1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.onnx fast.onnx", "missing.onnx"),
        ("model.onnx nowhere/fast.onnx", "folder does not exist"),
        ("model.onnx fast.onnx --precision int4", "invalid choice"),
        ("model.onnx fast.onnx --tolerance 0.1", "go together"),
        ("model.onnx fast.onnx --inputs feed.npz", "go together"),
        ("model.onnx fast.onnx --precision int8 --tolerance 0.1", "not allowed with"),
        ("model.onnx fast.onnx --tolerance 0.1 --inputs model.onnx", "cannot read"),
        ("model.onnx fast.onnx --tolerance 0.1 --inputs unnamed.npz", "'unnamed.npz' does not suit"),
    ],
)
def test_the_command_says_what_is_wrong_in_one_line(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(tagger(), "model.onnx")
    np.savez("unnamed.npz", FEEDS["X"])
    with pytest.raises(SystemExit, match="2"):
        main(["convert", *arguments.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("fast.onnx").exists()
