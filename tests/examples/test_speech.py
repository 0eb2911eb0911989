"""The speech detector, against the ONNX model that silero-vad ships with the same weights."""

import re
import wave

import detect_speech
import numpy as np
import onnxruntime
import pytest
from datafiles import data_file
from onnx_sessions import assert_same_outputs, operators, options_with, plain
from recordings import need_recordings
from support import assert_close

from mklpack.onnx import accelerate

RECORDING = detect_speech.DEBIAN_RECORDINGS / "librivox/sense_and_sensibility_01_austen_64kb-0870.wav"


@pytest.fixture(scope="module")
def frames():
    need_recordings()
    return detect_speech.read_frames(RECORDING)


@pytest.fixture(scope="module")
def onnx_probabilities(frames):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnxruntime.InferenceSession(data_file("silero-vad", "silero_vad/data/silero_vad.onnx"), options)
    samples = np.pad(frames.ravel(), (64, 0))  # the model takes 512 samples and the 64 before them
    state, probabilities = np.zeros((2, 1, 128), np.float32), []
    for start in range(0, frames.size, 512):
        inputs = {"input": samples[None, start : start + 576], "state": state, "sr": np.array(16000)}
        probability, state = model.run(None, inputs)
        probabilities.append(probability.item())
    return np.array(probabilities)


def write_wav(path, rate=16000, channels=1, width=2, samples=1000):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, samples, "NONE", ""))
        file.writeframes(bytes(samples * channels * width))


def test_matches_the_onnx_model(engine, frames, onnx_probabilities):
    assert onnx_probabilities.min() < 0.1
    assert onnx_probabilities.max() > 0.9
    detector = detect_speech.SpeechDetector()
    detector.run(frames[50:60])  # leaves speech in the state, which the next recording must not hear
    assert_close(detector.run(frames), onnx_probabilities, 1e-4)


def test_the_accelerated_file_matches_too(engine, frames, onnx_probabilities):
    assert_close(detect_speech.OnnxDetector().run(frames), onnx_probabilities, 1e-4)


@pytest.mark.parametrize("precision", ["int16", "bfloat16", "int8"])
def test_the_accelerated_file_keeps_the_decisions(best_engine, frames, onnx_probabilities, precision):
    probabilities = detect_speech.OnnxDetector(precision).run(frames)
    assert np.mean((probabilities >= 0.5) == (onnx_probabilities >= 0.5)) >= 0.98


def test_all_of_sileros_files(best_engine, frames):
    """Three parts of the recording at once, at both rates, or the whole of it as one sequence."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(frames.ravel(), (64, 0)), 576)[::512]
    paths = sorted(data_file("silero-vad", "silero_vad/data").glob("*.onnx"))
    assert len(paths) >= 3
    for path in paths:
        ours, theirs = accelerate(path, options_with(2)), plain(path)
        assert "Convolution" in operators(ours)
        if "sequence" in path.name:
            zeros = np.zeros((1, 1, 128), np.float32)
            assert_same_outputs(ours, theirs, {"input": windows, "h": zeros, "c": zeros})
            continue
        for rate in [16000] if "16k" in path.name else [16000, 8000]:
            states = [np.zeros((2, 3, 128), np.float32)] * 2
            for batch in (
                windows[: len(windows) // 3 * 3, :: 16000 // rate]
                .reshape(3, len(windows) // 3, -1)
                .swapaxes(0, 1)
            ):
                feeds = [{"input": batch, "state": state, "sr": np.array(rate)} for state in states]
                results = ours.run(None, feeds[0]), theirs.run(None, feeds[1])
                probabilities, states = zip(*results, strict=True)
                assert_close(*probabilities, 1e-4)
                assert_close(*states, 1e-4)


def test_command_line_runs_the_onnx_file(frames, capfd):
    detect_speech.main([str(RECORDING), "--onnx"])
    output, logged = capfd.readouterr()
    assert re.match(rf"{RECORDING.name}: 0\.\d\d-\d\.\d\d s", output)
    assert "initializer" not in logged


@pytest.mark.parametrize("precision", ["int16", "bfloat16", "int8"])
def test_reduced_precision_keeps_the_decisions(best_engine, frames, onnx_probabilities, precision):
    probabilities = detect_speech.SpeechDetector(precision).run(frames)
    assert np.mean((probabilities >= 0.5) == (onnx_probabilities >= 0.5)) >= 0.98


def test_command_line_reports_spans_and_the_change(frames, capsys):
    detect_speech.main([str(RECORDING), "--precision", "bfloat16"])
    output = capsys.readouterr().out
    assert re.match(rf"{RECORDING.name}: 0\.\d\d-\d\.\d\d s", output)
    assert float(re.search(r"from float32: (\S+)", output)[1]) > 0
    assert re.search(rf"flips: \d+ of {len(frames)}", output)


def test_spans_reach_both_ends():
    spans = detect_speech.speech_spans(np.array([0.9, 0.1, 0.2, 0.6, 0.7]))
    assert spans.tolist() == [[0, 0.032], [0.096, 0.16]]


def test_silence_has_no_speech(tmp_path, capsys):
    write_wav(tmp_path / "quiet.wav")
    detect_speech.main([str(tmp_path / "quiet.wav")])
    assert "quiet.wav: no speech" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: write_wav(path, rate=44100), "44100 Hz"),
        (lambda path: write_wav(path, channels=2), "2 channel"),
        (lambda path: write_wav(path, width=1), "8 bits"),
        (lambda path: write_wav(path, samples=0), "no samples"),
        (lambda path: path.write_text("not a recording"), "RIFF"),
        (lambda path: path.touch(), "too short"),
        (lambda path: None, "No such file"),
    ],
)
def test_an_unusable_recording_is_refused(make, reason, tmp_path, capsys):
    make(tmp_path / "bad.wav")
    with pytest.raises(SystemExit, match="2"):
        detect_speech.main([str(tmp_path / "bad.wav")])
    assert re.search(rf"cannot read .*bad\.wav.*{reason}", capsys.readouterr().err)
