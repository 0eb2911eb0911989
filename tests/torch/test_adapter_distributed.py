"""DistributedDataParallel and `fully_shard` over an accelerated module and one of ours, in two processes."""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import distributed, nn

import mklpack.torch

RANKS = 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.LSTM(3, 5, 2, bidirectional=True),
            mklpack.torch.GRU(10, 4, layer_norm=True),
        )

    def forward(self, x):
        return self.second(self.first(x)[0])[0]


def model_and_batches():
    torch.manual_seed(0)
    return Model(), torch.randn(3, 4, 2 * RANKS, 3)


def train(model, batches):
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for x in batches:
        optimiser.zero_grad()
        model(x).sin().mean().backward()
        optimiser.step()


def worker(rank, folder):
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group(
        "gloo", (folder / "store").as_uri(), datetime.timedelta(seconds=120), world_size=RANKS, rank=rank
    )
    model, batches = model_and_batches()
    if rank:
        model.first.reset_parameters()
    mklpack.torch.accelerate(model)(batches[0])  # on weights that the broadcast from rank 0 will overwrite
    share = batches.chunk(RANKS, dim=2)[rank]
    train(nn.parallel.DistributedDataParallel(model), share)

    sharded = mklpack.torch.accelerate(model_and_batches()[0])
    for module in (*sharded.children(), sharded):
        fully_shard(module, mesh=distributed.init_device_mesh("cpu", (RANKS,)))
        module.set_force_sum_reduction_for_comms(True)  # PyTorch 2.8 would forget to divide the sum
    train(sharded, share)
    gathered = {name: shard.full_tensor() for name, shard in sharded.state_dict().items()}
    torch.save([model.state_dict(), gathered], folder / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


def test_two_processes_train_as_one_does_on_the_whole_batch(tmp_path):
    from support import assert_close

    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-W", "error:mklpack leaves", __file__, tmp_path]
    workers = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(RANKS)]
    try:
        assert [process.wait(180) for process in workers] == [0] * RANKS
    finally:
        for process in workers:
            process.kill()

    model, batches = model_and_batches()
    train(model, batches)
    for rank in range(RANKS):
        for trained in torch.load(tmp_path / f"{rank}.pt"):
            for name, want in model.state_dict().items():
                assert_close(trained[name].numpy(), want.numpy(), 1e-5)


if __name__ == "__main__":
    worker(int(sys.argv[2]), Path(sys.argv[1]))
