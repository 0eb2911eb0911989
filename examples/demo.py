"""Run a trained network, then train one from scratch. This is `make demo`."""

import pronounce
import vowels

import mklpack as mp

WORDS = ["cat", "packed", "weights", "recurrent", "multiplication", "frabjous"]


def main() -> None:
    info = mp.info()
    print(f"processor: {info['cpu']}")
    print(f"backend: {info['backend']}, instruction set: {info['isa']}, threads: {info['threads']}")

    print("\n1. Pronouncing English with the trained GRU encoder and decoder of g2p-en\n")
    model = pronounce.Pronouncer()
    pronounce.show_words(model, WORDS)
    print()
    pronounce.show_backends()

    print("\n2. Training an LSTM from scratch to tell nine speakers apart (Japanese Vowels)\n")
    vowels.show_training()


if __name__ == "__main__":
    main()
