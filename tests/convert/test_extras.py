"""Without its framework, each adapter says what to install, and the rest of the package works."""

import subprocess
import sys

SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "keras", "safetensors"]))  # importing these now fails
import mklpack as mp

assert isinstance(mp.convert.from_torch(mp.GRU(3, 5).state_dict(), batch_first=False), mp.GRU)
for call in (
    lambda: mp.torch.accelerate,
    lambda: mp.convert.from_torch(object()),
    lambda: mp.onnx.load_layers,
    lambda: mp.convert.from_keras(object()),
    lambda: mp.save("model.safetensors", {}),
    lambda: mp.load("model.safetensors"),
):
    try:
        call()
    except ImportError as error:
        print(error)
"""


def test_a_missing_framework_names_its_extra(tmp_path):
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    advice = [line.partition(": ")[2] for line in result.stdout.splitlines()]
    extras = ["torch", "torch", "onnx", "keras", "storage", "storage"]
    assert advice == [f"pip install 'mklpack[{extra}]'" for extra in extras]
