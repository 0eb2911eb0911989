"""What `tune` costs in sessions. Its search is tested with PyTorch's, in tests/precision."""

from onnx_samples import FEEDS, tagger

from mklpack.onnx._tuning import profiling, tune


def test_listing_the_layers_makes_one_session(monkeypatch):
    made, accelerate = [], profiling.accelerate

    def noting(*arguments, precision):
        made.append(precision)
        return accelerate(*arguments, precision=precision)

    monkeypatch.setattr(profiling, "accelerate", noting)
    assert tune._Subject(tagger().SerializeToString(), [FEEDS]).layers() == [
        ("lstm",),
        ("filter",),
        ("head",),
    ]
    assert made == [{"": "int8"}]
