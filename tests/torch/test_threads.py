"""Accelerated calls run on PyTorch's threads, and a forked child can still make them."""

from workload import run

START = """
import copy
import torch
import mklpack as mp
from workload import also_in_child, count_threads, in_child

torch.set_num_threads(1)
plain, x = torch.nn.LSTM(256, 256), torch.randn(256, 16, 12).permute(2, 1, 0)
want, _ = plain(x)
(slope,) = torch.autograd.grad(want.sum(), plain.weight_hh_l0)

def check():
    from mklpack.torch import accelerate

    model = accelerate(copy.deepcopy(plain))
    y, _ = model(x)
    torch.testing.assert_close(y, want, atol=1e-5, rtol=0)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), model.weight_hh_l0)[0], slope, atol=1e-3, rtol=0)
"""

SHARING = """
before = count_threads()
check()
assert count_threads() == before, "PyTorch's count is one"

torch.set_num_threads(3)
before = count_threads()
from mklpack.torch import accelerate
with torch.no_grad():
    accelerate(copy.deepcopy(plain))(torch.empty(64, 16, 256).normal_())
assert count_threads() == before + 2
torch.ones(1 << 20).sum()
check()
assert count_threads() == before + 2, "they are the threads that PyTorch uses"

def child():
    check()
    in_child(check)

also_in_child(child)
check()

torch.set_num_threads(1)
mp.set_num_threads(2)
before = count_threads()
check()
assert count_threads() == before + 1, "our own pool, for a count that PyTorch does not have"
"""

IMPORTED_IN_THE_CHILD = """
x = x.contiguous()
torch.set_num_threads(2)
torch.ones(1 << 20).sum()  # from here on, libgomp would hang in a child
want = want.detach().numpy()

def child():
    from mklpack.torch import accelerate

    with torch.no_grad():
        assert abs(accelerate(plain)(x)[0].numpy() - want).max() < 1e-5

in_child(child)
"""


def test_calls_borrow_pytorchs_threads():
    run(START + SHARING)


def test_imported_in_a_forked_child():
    run(START + IMPORTED_IN_THE_CHILD)
