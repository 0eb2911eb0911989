"""The suites. Each is a list of comparisons; a comparison ends in a geometric mean and a worst case."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from mklpack.bench.cases import (
    ELEMENTWISE,
    LAYERS,
    PUBLISHED_MODELS,
    RECURRENT,
    SERVED_MODELS,
    SOFTMAXES,
    STATE_SPACE_MODELS,
    TRAINED_MODELS,
    Case,
    Shape,
)
from mklpack.bench.entrants import (
    ALL_INT8,
    MODULE,
    PEERS,
    PLAIN,
    PRECISIONS,
    Entrant,
    can_quantize,
    ways_to_run,
)


@dataclass(frozen=True)
class Rivals:
    """The fastest of some peers or, with none, the same backend's plain layer."""

    title: str
    peers: tuple[Entrant, ...]


FASTEST = Rivals("the fastest peer", tuple(map(Entrant, PEERS)))
TORCH = Rivals("PyTorch", (Entrant("torch"),))
COMPILED = Rivals("torch.compile", (Entrant("compile"),))
TORCH_LOOP = Rivals("the fastest loop in PyTorch", TORCH.peers)
TORCH_INT8 = Rivals("PyTorch's quantize_dynamic", (Entrant("torch", "int8"),))
TORCH_OR_NUMPY = Rivals("the faster of PyTorch and NumPy", (Entrant("torch"), Entrant("numpy")))
ORT = Rivals("ONNX Runtime", (Entrant("onnxruntime"),))
ORT_INT8 = Rivals("ONNX Runtime's dynamic quantisation", (Entrant("onnxruntime", "int8"),))
SGEMM = Rivals("plain cblas_sgemm", (Entrant("sgemm"),))
ITSELF = Rivals("the plain float32 layer", ())


@dataclass(frozen=True)
class Comparison:
    title: str
    cases: list[Case]
    against: Rivals = FASTEST
    variant: str = ""  # of mklpack

    def rivals(self, case: Case, backend: str) -> list[Entrant]:
        if not self.against.peers:
            return [Entrant(backend, PLAIN if case.option else "")]
        return [way for peer in self.against.peers for way in ways_to_run(peer, case)]


# Recurrent shapes are (T, N, I, H).
INFERENCE: list[Shape] = [
    (100, 1, 64, 64),
    (150, 1, 256, 256),
    (25, 4, 512, 512),
    (100, 16, 128, 128),
    (50, 32, 256, 256),
    (25, 64, 512, 512),
    (25, 4, 1024, 1024),
]
TRAINING = [shape for shape in INFERENCE if shape[1] >= 16]
STREAMING: list[Shape] = [(100, 1, hidden, hidden) for hidden in (24, 32, 64, 96, 128)]
AWKWARD: dict[str, list[Shape]] = {
    "sizes that fit no tile": [(100, 5, 65, 65), (50, 17, 150, 150), (25, 19, 333, 333)],
    "I != H": [(100, 4, 40, 128), (50, 16, 80, 256), (50, 16, 512, 128)],
    "batches of 2, 3 and 7": [(100, 2, 128, 128), (25, 3, 512, 512), (50, 7, 256, 256)],
}
OPTIONS: list[Shape] = [(100, 8, 64, 128), (50, 32, 256, 256)]
QUANTIZED_SIZES = (128, 256, 512, 1024)
LINEAR: list[Shape] = [(1, 1024, 1024), (16, 1024, 1024), (256, 1024, 1024), (8, 500, 2000)]
# The product of one LSTM step: rows by H by 4H.
MATMUL: list[Shape] = [(rows, hidden, 4 * hidden) for hidden in (128, 256, 1024) for rows in (1, 4, 16, 64)]
BATCHNORM: list[Shape] = [(32, 64, 28, 28), (4096, 256), (64, 128, 100)]
VECTORS: list[Shape] = [(5000,), (1_000_000,)]
MATRICES: list[Shape] = [(50, 100), (1000, 1000)]
# Whole models' shapes are (N, H), or for a published one (N, T).
MODEL_SHAPES: dict[str, list[Shape]] = {
    "speaker": [(1, 256), (16, 256)],
    "tagger": [(1, 256), (32, 256)],
    "separator": [(1, 128)],
    "lstm-denoiser": [(1, 128)],
    "gru-denoiser": [(1, 128), (1, 400)],
    "decoder": [(1, 512)],
    "word-model": [(20, 200)],
    "lstm-forecaster": [(64, 128)],
    "gru-forecaster": [(64, 128)],
    "policy": [(8, 128)],
    "encodec": [(1, 225)],  # 3 seconds
    "demucs": [(1, 187)],  # 3 seconds
    "kokoro-text": [(1, 100)],
    "pyannet": [(1, 589)],  # 10 seconds
    "easyocr": [(1, 127)],  # 512 pixels
    "open-unmix": [(1, 260)],  # 6 seconds
    # (N, T, width, layers, states): as in work on audio and time series; as in the 130M language models.
    "mamba": [(8, 256, 96, 4, 16), (1, 512, 768, 2, 16)],
    "mamba2": [(8, 256, 128, 4, 64), (1, 512, 768, 2, 128)],
}

# From code/kernels/rnn_problems.h of github.com/baidu-research/DeepBench, as (layer, T, each N, each H), with
# I = H. Where it repeats a GRU at 187, 375, 750 and 1,500 steps, only the shortest is here.
_Problems = list[tuple[str, int, tuple[int, ...], tuple[int, ...]]]
DEEPBENCH_INFERENCE: _Problems = [
    ("rnn", 672, (1,), (32,)),
    ("rnn", 96, (1,), (64,)),
    ("lstm", 150, (1, 2, 4), (256,)),
    ("lstm", 25, (1, 2, 4), (512, 1024, 2048)),
    ("lstm", 50, (1, 2, 4), (1536,)),
    ("gru", 1, (1, 2, 4), (512,)),
    ("gru", 1500, (1, 2, 4), (1024,)),
    ("gru", 187, (1, 2, 4), (1536, 2048, 2560, 2816)),
]
DEEPBENCH_TRAINING: _Problems = [
    ("rnn", 50, (16, 32, 64, 128), (1760, 2048, 2560)),
    ("lstm", 150, (16, 32, 64), (256,)),
    ("lstm", 25, (16, 32, 64, 128), (512, 1024, 2048, 4096)),
    ("lstm", 50, (8, 16, 32), (1536,)),
    ("gru", 1, (32,), (512,)),
    ("gru", 1500, (32, 64), (1024,)),
    ("gru", 187, (32,), (1536, 2048, 2560, 2816)),
]


def usual_shapes(layer: str, mode: str) -> list[Shape]:
    if LAYERS[layer] == "recurrent":
        return {"inference": INFERENCE, "streaming": STREAMING, "training": TRAINING}[mode]
    if layer in MODEL_SHAPES:
        return MODEL_SHAPES[layer]
    if LAYERS[layer] == "activation":
        return MATRICES if layer in SOFTMAXES else VECTORS
    return {"linear": LINEAR, "matmul": MATMUL, "batchnorm": BATCHNORM}[layer]


def quantized(title: str, cases: list[Case], precisions: Iterable[str]) -> list[Comparison]:
    cases = [case for case in cases if can_quantize(case)]
    return [
        Comparison(f"{title}, {precision}", cases, against, precision)
        for precision in precisions
        for against in ([ITSELF, ORT_INT8] if precision == "int8" else [ITSELF])
    ]


def whole_models(cases: list[Case]) -> list[Comparison]:
    """Every way to accelerate some models."""
    served = [case for case in cases if case.mode == "inference"]
    trained = [case for case in cases if case.mode == "training"]
    comparisons = [
        Comparison("whole models", served, TORCH, "accelerate"),
        Comparison("whole models, frozen", served, TORCH, "frozen"),
        Comparison("whole models, int16", served, TORCH, "frozen int16"),
        Comparison("whole models, int8", served, TORCH, "frozen int8"),
        Comparison("whole models, int8", served, TORCH_INT8, "frozen int8"),
        Comparison("whole models, a step of Adam", trained, TORCH, "accelerate"),
    ]
    return [comparison for comparison in comparisons if comparison.cases]


def _published(title: str, cases: list[Case], variants: dict[str, str]) -> list[Comparison]:
    """`variants` are mklpack's, each with what it adds to the title."""
    return [
        Comparison(title + suffix, cases, against, variant)
        for variant, suffix in variants.items()
        for against in (TORCH, COMPILED)
    ]


def _grid(
    layers: Iterable[str], mode: str, shapes: list[Shape] | None = None, spread: bool = False
) -> list[Case]:
    return [
        Case(layer, mode, shape, spread) for layer in layers for shape in shapes or usual_shapes(layer, mode)
    ]


def _quick() -> list[Comparison]:
    model = whole_models(_grid(["speaker"], "inference", [(1, 256)]))
    layers = _grid(["lstm", "gru"], "inference", [(150, 1, 256, 256), (100, 16, 128, 128)])
    return [
        *(comparison for comparison in model if comparison.against == TORCH),
        Comparison("inference", layers),
        *(Comparison(f"inference, {precision}", layers, ITSELF, precision) for precision in PRECISIONS),
        Comparison("one streaming step", _grid(["lstm"], "streaming", [(100, 1, 64, 64)])),
        Comparison("training step", _grid(["lstm", "gru"], "training", [(100, 16, 128, 128)])),
        Comparison("packed product", _grid(["matmul"], "inference", [(4, 256, 1024)])),
    ]


def _training(title: str, shapes: list[Shape]) -> list[Comparison]:
    return [
        Comparison(f"{title}, {names}, {lengths} lengths", _grid(layers, "training", shapes, spread), TORCH)
        for names, layers in (("LSTM", ["lstm"]), ("GRU and RNN", ["gru", "rnn"]))
        for lengths, spread in (("equal", False), ("spread", True))
    ]


def _precisions() -> list[Comparison]:
    def stacks(mode: str, steps: int, *batches: int) -> list[Case]:
        return [Case("lstm", mode, (steps, n, h, h), depth=2) for h in QUANTIZED_SIZES for n in batches]

    groups = {
        "one sequence": stacks("inference", 50, 1),
        "one stream": stacks("streaming", 50, 1),
        "batches of 4 to 64": stacks("inference", 25, 4, 16, 64),
    }
    every = [case for cases in groups.values() for case in cases]
    whole = [case for case in every if case.mode == "inference"]
    return [
        *(
            Comparison(f"two-layer LSTM, {title}", cases, ITSELF, variant)
            for variant in (*PRECISIONS, ALL_INT8)
            for title, cases in (groups | {"every case": every}).items()
        ),
        *(Comparison("two-layer LSTM", whole, ORT_INT8, variant) for variant in ("int8", ALL_INT8)),
    ]


def _options() -> list[Comparison]:
    def layers(option: str, shapes: list[Shape]) -> list[Case]:
        return [
            Case(layer, "training", shape, option=option) for shape in shapes for layer in ("lstm", "gru")
        ]

    policy = [Case("policy", "training", shape, option="resets") for shape in MODEL_SHAPES["policy"]]
    return [
        *(
            Comparison(f"layer norm, {shape}", layers("layer_norm", [shape]), TORCH_LOOP, variant)
            for shape in OPTIONS
            for variant in ("", MODULE)
        ),
        Comparison("a policy, replayed with resets", policy, TORCH_LOOP, MODULE),
        *(
            Comparison(f"training step with {option}", layers(option, OPTIONS), ITSELF)
            for option in ("layer_norm", "recurrent_dropout", "resets")
        ),
    ]


def _deepbench(mode: str, problems: _Problems) -> list[Case]:
    return [
        Case(layer, mode, (steps, batch, hidden, hidden))
        for layer, steps, batches, sizes in problems
        for hidden in sizes
        for batch in batches
    ]


SUITES: dict[str, list[Comparison]] = {
    "quick": _quick(),
    "inference": [
        Comparison("inference", _grid(RECURRENT, "inference")),
        *(Comparison(f"{layer.upper()} inference", _grid([layer], "inference")) for layer in RECURRENT),
    ],
    # With several thread counts, the summary has what each gains.
    "one-sequence": [
        Comparison(
            "one sequence",
            [
                Case("lstm", "inference", (150, 1, hidden, hidden), depth=depth)
                for hidden, depth in ((64, 3), (128, 1), (128, 2), (256, 1), (256, 3))
            ],
            ORT,
        )
    ],
    "awkward": [
        Comparison(f"inference, {title}", _grid(RECURRENT, "inference", shapes))
        for title, shapes in AWKWARD.items()
    ],
    "streaming": [
        Comparison("one streaming step", _grid(["lstm", "gru"], "streaming"), against)
        for against in (ORT, FASTEST)
    ],
    "training": _training("training step", TRAINING),
    "awkward-training": [
        comparison
        for title, shapes in AWKWARD.items()
        for comparison in _training(f"training, {title}", shapes)
    ],
    "deepbench": [Comparison("DeepBench inference", _deepbench("inference", DEEPBENCH_INFERENCE))],
    "deepbench-training": [
        Comparison("DeepBench training", _deepbench("training", DEEPBENCH_TRAINING), TORCH)
    ],
    "linear": [
        Comparison("Linear inference", _grid(["linear"], "inference"), TORCH_OR_NUMPY),
        Comparison("Linear inference", _grid(["linear"], "inference")),
        Comparison("Linear backward", _grid(["linear"], "backward"), TORCH),
    ],
    "activations": [
        Comparison("element-wise activations", _grid(ELEMENTWISE, "inference"), TORCH_OR_NUMPY),
        Comparison("element-wise gradients", _grid(ELEMENTWISE, "backward"), TORCH),
        Comparison("softmaxes", _grid(SOFTMAXES, "inference"), TORCH_OR_NUMPY),
        Comparison("softmax gradients", _grid(SOFTMAXES, "backward"), TORCH),
        # PyTorch's gradients of these read the saved output.
        Comparison(
            "gradients from the output",
            _grid(["tanh", "sigmoid", "softmax"], "backward"),
            TORCH,
            "from-output",
        ),
    ],
    "batchnorm": [
        Comparison("batch norm, forward and backward", _grid(["batchnorm"], "training"), TORCH_OR_NUMPY),
        Comparison("batch norm, inference", _grid(["batchnorm"], "inference"), TORCH_OR_NUMPY),
    ],
    "matmul": [
        Comparison("packed product", _grid(["matmul"], "inference"), against) for against in (SGEMM, FASTEST)
    ],
    "precision": _precisions(),
    "options": _options(),
    "accelerate": [
        *(
            Comparison(
                "accelerate, frozen", _grid(["lstm"], "inference", [(150, 1, 256, 256)]), against, "frozen"
            )
            for against in (ITSELF, TORCH)
        ),
        Comparison("accelerate, training step", _grid(RECURRENT, "training"), TORCH, "accelerate"),
    ],
    "models": whole_models(_grid(SERVED_MODELS, "inference")),
    "models-training": whole_models(_grid(TRAINED_MODELS, "training")),
    "published": _published(
        "published models",
        _grid(PUBLISHED_MODELS, "inference"),
        {"accelerate": "", "frozen": ", frozen", "frozen int16": ", int16"},
    ),
    "published-training": _published(
        "a step of Adam", _grid(["word-model", "separator", "open-unmix"], "training"), {"accelerate": ""}
    ),
    "mamba": [
        Comparison("Mamba and Mamba-2" + suffix, _grid(STATE_SPACE_MODELS, "inference"), TORCH, variant)
        for variant, suffix in {"accelerate": "", "frozen int16": ", int16"}.items()
    ],
    "mamba-training": [
        Comparison("a step of Adam", _grid(STATE_SPACE_MODELS, "training"), TORCH, "accelerate")
    ],
    "subnormals": [
        Comparison("a state decaying from 1e-30", [Case("rnn", "decay", (5000, 1, 64, 64))], ITSELF, "tiny")
    ],
}
