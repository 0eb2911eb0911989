"""`accelerating` reaches the sessions that other code makes: first in small, then in four real packages."""

import contextvars
import os
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
import onnxruntime
import pytest
from onnx.helper import make_node
from onnx_samples import FEEDS, answer, tagger
from onnx_sessions import model_of, operators, options_with, plain
from onnxruntime import InferenceSession
from recordings import need_recordings
from support import assert_close

import mklpack.onnx as mo

MODEL = tagger().SerializeToString()


def is_accelerated(session):
    return "Dense" in operators(session)


class Subclass(InferenceSession):
    def __init__(self, name):
        super().__init__(path_or_bytes=MODEL, providers=["CPUExecutionProvider"])
        self.name = name


def test_however_the_class_was_imported():
    before = dict(vars(InferenceSession))
    with mo.accelerating():
        sessions = [
            onnxruntime.InferenceSession(MODEL),
            InferenceSession(MODEL, options_with()),
            Subclass("own"),
        ]
    assert vars(InferenceSession) == before
    assert not is_accelerated(InferenceSession(MODEL))
    sessions[0].set_providers(["CPUExecutionProvider"])
    for session in sessions:
        assert is_accelerated(session)
        assert_close(answer(session), answer(plain(MODEL)), 1e-5)


def test_blocks_nest_and_end_with_an_exception():
    want = {each: answer(mo.accelerate(MODEL, precision=each)) for each in ("int8", "int16", None)}
    before = InferenceSession.__init__
    with pytest.raises(KeyError), mo.accelerating("int8"):
        with pytest.raises(KeyError), mo.accelerating(precision="int16"):
            assert_close(answer(InferenceSession(MODEL)), want["int16"], 0)
            assert_close(answer(mo.accelerate(MODEL)), want[None], 0)
            raise KeyError
        assert_close(answer(InferenceSession(MODEL)), want["int8"], 0)
        raise KeyError
    assert InferenceSession.__init__ is before


def test_other_threads_are_not_touched():
    def in_a_block_of_its_own():
        with mo.accelerating():
            return InferenceSession(MODEL)

    with ThreadPoolExecutor(1) as pool, mo.accelerating():
        assert not is_accelerated(pool.submit(InferenceSession, MODEL).result())
        assert not is_accelerated(
            pool.submit(contextvars.copy_context().run, InferenceSession, MODEL).result()
        )
        assert is_accelerated(pool.submit(in_a_block_of_its_own).result())
        assert is_accelerated(InferenceSession(MODEL))


def test_errors_are_the_usual_ones_and_a_model_with_nothing_for_us_is_no_news(tmp_path):
    with pytest.raises(ValueError, match="precision"), mo.accelerating("int4"):
        pass
    with mo.accelerating():
        InferenceSession(model_of([make_node("Relu", ["X"], ["Y"])], {}, FEEDS).SerializeToString())
        with pytest.raises(TypeError, match="Unable to load"):
            InferenceSession(3)
        with pytest.raises(Exception, match="NO_SUCHFILE"):
            InferenceSession(tmp_path / "missing.onnx")
    with pytest.raises(ValueError, match="matches no"), mo.accelerating({"missing": "int8"}):
        InferenceSession(MODEL)


def test_a_plan_is_for_the_model_that_has_its_names():
    other = tagger()
    other.graph.node[0].name = "another"
    sources, plan = (other.SerializeToString(), tagger().SerializeToString()), {"lstm": "int8"}
    with mo.accelerating(plan):
        sessions = [InferenceSession(source) for source in sources]
    for session, source, precision in zip(sessions, sources, (None, plan), strict=True):
        session.set_providers(["CPUExecutionProvider"])
        np.testing.assert_array_equal(answer(session), answer(mo.accelerate(source, precision=precision)))


def test_a_converted_file_needs_no_library_in_a_block(tmp_path):
    mo.convert(MODEL, tmp_path / "fast.onnx")
    with mo.accelerating():
        assert_close(answer(InferenceSession(tmp_path / "fast.onnx")), answer(plain(MODEL)), 1e-5)


# ---- Packages that make their own sessions ----


def package(name):
    """Skips a test without it, or in CI fails it."""
    return import_module(name) if os.environ.get("CI") else pytest.importorskip(name)


def picture_of(text, size):
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((12, 8), text, "black", ImageFont.load_default(36))
    return image


@pytest.mark.filterwarnings("ignore:path is deprecated:DeprecationWarning:silero_vad.model")
def test_silero():
    import torch
    from detect_speech import DEBIAN_RECORDINGS

    need_recordings()
    threads = torch.get_num_threads()
    silero = package("silero_vad")
    torch.set_num_threads(threads)  # importing it changes that
    audio = torch.from_numpy(np.fromfile(DEBIAN_RECORDINGS / "goforward.raw", "<i2") / np.float32(32768))
    with mo.accelerating():
        ours = silero.load_silero_vad(onnx=True)
    theirs = silero.load_silero_vad(onnx=True)
    assert {"Recurrent", "Cell"}.intersection(operators(ours.session))
    assert_close(ours.audio_forward(audio, 16000), theirs.audio_forward(audio, 16000), 1e-4)
    assert silero.get_speech_timestamps(audio, ours) == silero.get_speech_timestamps(audio, theirs) != []


def test_piper():
    piper, hub = package("piper"), package("huggingface_hub")
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    files = [hub.hf_hub_download("rhasspy/piper-voices", each) for each in (name, f"{name}.json")]
    with mo.accelerating():
        ours = piper.PiperVoice.load(*files)
    assert "Convolution" in operators(ours.session)
    steady = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0)
    (got,), (want,) = (
        voice.synthesize("Go forward.", steady) for voice in (ours, piper.PiperVoice.load(*files))
    )
    assert len(want.audio_float_array) > want.sample_rate // 2
    assert_close(got.audio_float_array, want.audio_float_array, 1e-3)


def test_rapidocr():
    rapidocr = package("rapidocr")
    settings = {"Global.log_level": "error", "Det.limit_side_len": 64}
    picture = np.array(picture_of("Packed weights", (320, 64)))
    with mo.accelerating():
        ours = rapidocr.RapidOCR(params=settings)
        got = ours(picture)  # it makes each session when that is first needed
    assert "Dense" in operators(ours.text_rec.session.session)
    want = rapidocr.RapidOCR(params=settings)(picture)
    assert got.txts == want.txts == ("Packed weights",)
    assert_close(got.scores, want.scores, 1e-4)


@pytest.mark.parametrize("precision", [None, "int8"])
def test_ddddocr(precision):
    ddddocr = package("ddddocr")
    with mo.accelerating(precision):
        reader = ddddocr.DdddOcr(beta=True, show_ad=False)
    assert "Recurrent" in operators(reader.ocr_engine.session)
    assert reader.classification(picture_of("4h7e2", (140, 60))) == "4h7e2"
