"""Tunes Piper's voice on three sentences, and checks the plan on twelve others, beside each single precision.

It needs the `piper-tts` package for phonemes, and downloads the voice, 63 MB, from Hugging Face.
"""

from __future__ import annotations

import argparse
import json
import time
from collections import Counter
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime import InferenceSession
from piper.phoneme_ids import phonemes_to_ids
from piper.phonemize_espeak import EspeakPhonemizer

import mklpack.onnx as mo
from mklpack._base.outputs import difference, outputs_in
from mklpack.bench.onnx_file import PLAIN, compare
from mklpack.bench.onnx_inputs import Feed
from mklpack.onnx._tuning.profiling import options_for

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCES = [
    "The train to the coast leaves at a quarter past nine.",
    "She folded the map and put it back in her coat.",
    "Nobody expected the river to rise so quickly that spring.",
    "Please close the window before you go.",
    "A small brown dog was sleeping under the kitchen table.",
    "We measured the wall twice and still cut the shelf too short.",
    "Good morning.",
    "Why would anyone paint a lighthouse green?",
    "The committee will publish its findings early next year, after a long public inquiry.",
    "Turn left at the bakery, then walk two hundred metres.",
    "His grandmother kept bees, and sold the honey on Saturdays.",
    "It rained for eleven days.",
    "The orchestra tuned their instruments while the audience found their seats.",
    "I have never seen such a large pumpkin!",
    "Fresh snow covered the tracks by dawn.",
]


def feeds_for(config: Path) -> list[Feed]:
    """With the noise off."""
    ids, phonemizer, feeds = json.loads(config.read_bytes())["phoneme_id_map"], EspeakPhonemizer(), []
    for sentence in SENTENCES:
        tokens = phonemes_to_ids(
            [each for part in phonemizer.phonemize("en-us", sentence) for each in part], ids
        )
        scales = np.array([0, 1, 0], np.float32)
        feeds.append(
            {"input": np.array([tokens]), "input_lengths": np.array([len(tokens)]), "scales": scales}
        )
    return feeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tolerance", type=float, default=2e-2)
    tolerance = parser.parse_args().tolerance
    path, config = (hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json"))
    feeds = feeds_for(Path(config))

    start = time.perf_counter()
    plan = mo.tune(path, feeds[:3], tolerance=tolerance)
    print(f"tune took {time.perf_counter() - start:.0f} s: {dict(Counter(plan.values()))}", flush=True)

    precisions = {"float32": None, "int16": "int16", "int8": "int8", "the plan": plan}
    sessions = {
        name: mo.accelerate(path, options_for(1), precision=each) for name, each in precisions.items()
    }
    sessions[PLAIN] = InferenceSession(path, options_for(1))
    right = [outputs_in(sessions[PLAIN].run(None, feed)) for feed in feeds[3:]]
    for row in compare(sessions, feeds[3], threads=1, seconds=0, rounds=7)[:-1]:
        results = [outputs_in(sessions[row.name].run(None, feed)) for feed in feeds[3:]]
        errors = [each.error for each in map(difference, results, right) if not each.change]
        spread = f"errors from {min(errors):.0e} to {max(errors):.0e}" if errors else ""
        print(f"{row.name:9} {row.speedup:.2f}x; {len(errors)} of {len(right)} keep their length; {spread}")


if __name__ == "__main__":
    main()
