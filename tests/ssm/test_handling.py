"""Bad input, compilers and transforms, memory, and Ctrl-C."""

import time

import pytest
import torch
from probes import ctrl_c, signal_after_working
from ssm_reference import (
    assert_near,
    chunk_arguments,
    convolution_arguments,
    is_float,
    linear_arguments,
    results_and_gradients,
    selective_arguments,
)

from mklpack.torch import Mamba, Mamba2, ssm


def update_arguments():
    shapes = {
        "state": (2, 4, 3, 5),
        "A": (4, 3, 5),
        "B": (2, 2, 5),
        "C": (2, 2, 5),
        "D": (4, 3),
        "dt_bias": (4, 3),
    }
    shapes |= dict.fromkeys(["x", "dt", "z"], (2, 4, 3))
    return {name: torch.rand(shape) for name, shape in shapes.items()}


def convolution_update_arguments():
    shapes = {"x": (2, 3), "conv_state": (2, 3, 4), "weight": (3, 4), "bias": (3,)}
    return {name: torch.rand(shape) for name, shape in shapes.items()}


CALLS = {
    ssm.selective_scan_fn: selective_arguments,
    ssm.mamba_chunk_scan_combined: chunk_arguments,
    ssm.causal_conv1d_fn: convolution_arguments,
    ssm.linear_scan: lambda: linear_arguments(2, 37, 3),
    ssm.selective_state_update: update_arguments,
    ssm.causal_conv1d_update: convolution_update_arguments,
}
WHOLE, STEPS = list(CALLS)[:4], list(CALLS)[4:]

FAULTS = {
    "integers": torch.Tensor.long,
    "complex": torch.Tensor.cfloat,
    "another device": lambda tensor: tensor.to("meta"),
    "sparse": torch.Tensor.to_sparse,
    "an array": torch.Tensor.numpy,
    "no axes": torch.Tensor.sum,
}


@pytest.mark.parametrize("function", CALLS)
def test_a_bad_tensor_is_named_and_nothing_changes(function):
    arguments = CALLS[function]()
    before = {name: each.clone() for name, each in arguments.items() if is_float(each)}
    for name, tensor in before.items():
        for fault in FAULTS.values():
            with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
                function(**arguments | {name: fault(tensor)})
        with pytest.raises(ValueError, match="must have shape"):
            function(**arguments | {name: torch.cat([tensor, tensor[:1]])})
    assert all(torch.equal(arguments[name], tensor) for name, tensor in before.items())


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [
        (ssm.selective_scan_fn, {"B": torch.ones(2, 2, 5, 37)}, "groups of B"),
        (ssm.selective_scan_fn, {"A": torch.ones(19, 0)}, "A must have at least one"),
        (ssm.mamba_chunk_scan_combined, {"B": torch.ones(2, 37, 3, 7)}, "groups of B"),
        (ssm.mamba_chunk_scan_combined, {"seq_idx": torch.ones(2, 37)}, "seq_idx"),
        (ssm.mamba_chunk_scan_combined, {"dt_limit": 3}, "dt_limit"),
        (ssm.mamba_chunk_scan_combined, {"return_varlen_states": True}, "cu_seqlens"),
        (ssm.causal_conv1d_fn, {"activation": "relu"}, "activation"),
        (ssm.causal_conv1d_fn, {"seq_idx": torch.ones(2, 37).int()}, "return_final_states"),
        (ssm.causal_conv1d_fn, {"final_states_out": torch.ones(2, 19, 4)}, "final_states_out"),
        (ssm.causal_conv1d_update, {"conv_state": torch.ones(2, 3, 2)}, "conv_state"),
        (ssm.causal_conv1d_update, {"conv_state_indices": torch.tensor([0, 2])}, "conv_state_indices"),
        (ssm.causal_conv1d_update, {"cache_seqlens": torch.tensor([0])}, "cache_seqlens"),
        (ssm.selective_state_update, {"state_batch_indices": torch.tensor([0, 2])}, "state_batch_indices"),
    ],
)
def test_other_bad_arguments(function, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(**CALLS[function]() | changes)


def test_a_tensor_whose_storage_is_gone_is_refused():
    a, b = torch.ones(3, 4, 5)[1:], torch.ones(2, 4, 5)
    a.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"in memory|storage"):
        ssm.linear_scan(a, b)


def test_the_operators_check_their_own_arguments():
    x, sides, options = (
        torch.ones(1, 2, 4),
        torch.ones(1, 2, 1, 3),
        (*[None] * 5, False, False, 0.0, 1.0, False),
    )
    for dt, A, C in [
        (x, x[0], sides),
        (x[..., :3], x[0, 0], sides),
        (x, x[0, 0], sides[:, :1]),
        (x, x[0, 0].double(), sides),
    ]:
        with pytest.raises((TypeError, ValueError), match="must"):
            torch.ops.mklpack.scan(x, dt, A, sides, C, *options)


def test_a_subclass_of_tensor_is_taken():
    class Tagged(torch.Tensor):
        pass

    arguments = selective_arguments()
    tagged = results_and_gradients(
        ssm.selective_scan_fn, arguments | {"u": arguments["u"].as_subclass(Tagged)}
    )
    assert_near(tagged, results_and_gradients(ssm.selective_scan_fn, arguments), 0)


class Calling(torch.nn.Module):
    def __init__(self, function, constants):
        super().__init__()
        self.function, self.constants = function, constants

    def forward(self, tensors):
        return self.function(**tensors, **self.constants)


def exported(function, arguments):
    tensors = {name: each for name, each in arguments.items() if isinstance(each, torch.Tensor)}
    module = Calling(function, {name: each for name, each in arguments.items() if name not in tensors})
    program = torch.export.export(module, (tensors,))
    assert "torch.ops.mklpack" in program.graph_module.code
    return lambda **given: program.module()({name: given[name] for name in tensors})


def compiled(function, arguments):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("convert", [compiled, exported])
@pytest.mark.parametrize("function", WHOLE)
def test_compilers_keep_results_and_gradients(function, convert):
    arguments = CALLS[function]()
    expected = results_and_gradients(function, arguments)
    assert_near(results_and_gradients(convert(function, arguments), arguments), expected, 0)


@pytest.mark.parametrize("convert", [compiled, exported])
@pytest.mark.parametrize(
    ("function", "indices"), [(STEPS[0], "state_batch_indices"), (STEPS[1], "conv_state_indices")]
)
def test_compilers_keep_a_step_in_place(function, indices, convert):
    for arguments in (CALLS[function](), CALLS[function]() | {indices: torch.tensor([-1, 0])}):
        plain, other, example = ({name: each.clone() for name, each in arguments.items()} for _ in range(3))
        assert_near(convert(function, example)(**other), function(**plain), 1e-6)
        assert_near(other, plain, 1e-6)


@pytest.mark.parametrize("make", [Mamba, lambda width: Mamba2(width, 5, headdim=4)], ids=["Mamba", "Mamba2"])
def test_one_exported_module_serves_any_batch_and_length(make):
    module, free = make(8), torch.export.Dim.DYNAMIC
    program = torch.export.export(module, (torch.randn(2, 5, 8),), dynamic_shapes=[{0: free, 1: free}])
    x = torch.randn(3, 40, 8)
    assert_near(program.module()(x), module(x), 1e-6)


def test_the_shapes_that_compilers_are_told_are_true():
    x, w = torch.rand(2, 6, 5).mT.requires_grad_(), torch.rand(6, 3, requires_grad=True)
    sides = torch.rand(2, 5, 1, 3, requires_grad=True)
    scan = x, x, w, sides, sides, None, x, None, None, None, True, True, 0.0, 9.0, True
    for operator, arguments in [
        (torch.ops.mklpack.scan, scan),
        (torch.ops.mklpack.causal_convolution, (x, w, None, torch.rand(2, 6, 4), None, True)),
        (torch.ops.mklpack.linear_scan, (x, x.detach().contiguous(), None)),
        (torch.ops.mklpack.gated_norm, (x, torch.rand(6), x, 3, 1e-5, False)),
    ]:
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
        upstream = list(operator(*arguments)) * (2 if operator is torch.ops.mklpack.linear_scan else 1)
        backward = getattr(torch.ops.mklpack, f"{operator.__name__}_backward")
        detached = torch.utils._pytree.tree_map_only(
            torch.Tensor, torch.Tensor.detach, (upstream, *arguments)
        )
        torch.library.opcheck(backward, detached, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("make", [Mamba, lambda width: Mamba2(width, 5, headdim=4)], ids=["Mamba", "Mamba2"])
def test_gradients_for_each_example_by_vmap(make):
    module, x = make(8), torch.randn(3, 1, 6, 8)
    seq_idx = {"seq_idx": torch.tensor([[0, 0, 1, 1, 1, 2]])} if isinstance(module, Mamba2) else {}

    def loss(parameters, example):
        return torch.func.functional_call(module, parameters, example, seq_idx).square().sum()

    parameters = dict(module.named_parameters())
    each = torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
    last = dict(
        zip(parameters, torch.autograd.grad(loss(parameters, x[2]), list(parameters.values())), strict=True)
    )
    assert_near({name: gradients[2] for name, gradients in each.items()}, last, 1e-4)


@pytest.mark.parametrize("make", [Mamba, Mamba2])
def test_what_training_keeps_does_not_grow_with_channels_times_states(make):
    def kept_bytes(states):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            make(64, states)(torch.randn(1, 512, 64))
        return sum(storages.values())

    assert kept_bytes(32) - kept_bytes(16) < 512 * 128 * 16 * 4 / 20


def test_ctrl_c_stops_a_long_scan():
    """Left alone this would take minutes: B and C are views, with very many states."""
    x, sides = torch.ones(1, 200_000, 1), torch.ones(()).expand(1, 200_000, 1, 100_000)
    options = (*[None] * 5, False, False, 0.0, 1.0, False)
    arguments = x, x, -torch.ones(x.shape[2], sides.shape[3]), sides, sides, *options
    start = time.process_time()
    with pytest.raises(KeyboardInterrupt), signal_after_working(0.05, ctrl_c):
        torch.ops.mklpack.scan(*arguments)
    assert time.process_time() - start < 10
