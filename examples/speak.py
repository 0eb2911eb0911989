"""Speed up a published ONNX file: a voice of the Piper speech synthesiser, from Hugging Face (64 MB)."""

import json
import statistics
import time
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import mklpack.onnx

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCE = "The North Wind and the Sun were disputing which was stronger."
PHONEMES = "ðə nˈɔːɹθ wˈɪnd ænd ðə sˈʌn wɜː dɪspjˈuːɾɪŋ wˈɪtʃ wʌz stɹˈɔŋɡɚ."  # noqa: RUF001
PLAIN = "plain ONNX Runtime"
ROUNDS = 5


def download_voice() -> tuple[Path, dict[str, list[int]]]:
    """The ONNX file, and the number of each phoneme in it. Both are kept for the next time."""
    model, settings = (Path(hf_hub_download(VOICES, name)) for name in (VOICE, f"{VOICE}.json"))
    return model, json.loads(settings.read_bytes())["phoneme_id_map"]


def inputs_for(phonemes: str, numbers: dict[str, list[int]]) -> dict[str, np.ndarray]:
    """What Piper gives its model, but with the noise turned off, so that two runs can be compared."""
    tokens = [numbers[symbol][0] for symbol in "_".join(f"^{phonemes}$")]
    noise, slowness, noise_of_durations = 0, 1, 0
    return {
        "input": np.array([tokens], np.int64),
        "input_lengths": np.array([len(tokens)], np.int64),
        "scales": np.array([noise, slowness, noise_of_durations], np.float32),
    }


def describe_error(sound: np.ndarray, right: np.ndarray) -> str:
    if sound.shape != right.shape:  # the model ROUNDS each phoneme's duration
        return "another length"
    return f"{np.linalg.norm(sound - right) / np.linalg.norm(right):.1e}"


def main() -> None:
    path, numbers = download_voice()
    inputs = inputs_for(PHONEMES, numbers)
    sessions = {
        PLAIN: onnxruntime.InferenceSession(path),
        "accelerate(path)": mklpack.onnx.accelerate(path),
        '  precision="int16"': mklpack.onnx.accelerate(path, precision="int16"),
    }

    sounds, times = {}, {name: [] for name in sessions}
    for _ in range(ROUNDS):
        for name, session in sessions.items():
            # An untimed run wakes this session's threads, while those of the one before go to sleep.
            (sounds[name],) = session.run(None, inputs)
            start = time.perf_counter()
            session.run(None, inputs)
            times[name].append(time.perf_counter() - start)

    print(f'{path.name} says "{SENTENCE}"')
    print(f"the median of {ROUNDS} runs, taken in turns, with ONNX Runtime's default options")
    print(f"{'':20}{'time':>10}{'speed-up':>10}{'relative error':>16}")
    seconds = {name: statistics.median(each) for name, each in times.items()}
    for name in sessions:
        timing = f"{seconds[name] * 1000:7.0f} ms{seconds[PLAIN] / seconds[name]:9.1f}x"
        print(f"{name:20}{timing}{describe_error(sounds[name], sounds[PLAIN]):>16}")


if __name__ == "__main__":
    main()
