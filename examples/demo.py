"""`make demo`: speed up an ONNX file, run a trained network, train one, and speed up a PyTorch model."""

import sys
from importlib.util import find_spec

import pronounce
import speak
import vowels

import mklpack as mp

WORDS = ["cat", "packed", "weights", "recurrent", "multiplication", "frabjous"]


def main() -> None:
    info = mp.info()
    print(f"processor: {info['cpu']}")
    print(f"backend: {info['backend']}, instruction set: {info['isa']}, threads: {info['threads']}")

    print("\n1. A published ONNX file, before and after mklpack.onnx.accelerate\n")
    try:
        speak.download_voice()
    except OSError as error:  # the other parts need no network
        print(f"not run, as {speak.VOICES} could not be downloaded: {error}")
    else:
        speak.main()

    print("\n2. Pronouncing English with the trained GRU encoder and decoder of g2p-en\n")
    model = pronounce.Pronouncer()
    pronounce.show_words(model, WORDS)
    print()
    pronounce.show_backends()

    print("\n3. Training an LSTM from scratch to tell nine speakers apart (Japanese Vowels)\n")
    vowels.show_training()

    print("\n4. The pronouncer again, in PyTorch, before and after mklpack.torch.accelerate\n")
    if find_spec("torch") is None:
        print(f"not run without PyTorch: {sys.executable} -m pip install torch")
    else:
        import pronounce_in_pytorch

        pronounce_in_pytorch.main()


if __name__ == "__main__":
    main()
