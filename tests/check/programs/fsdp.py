"""The standard FSDP2 recipe on two ranks: build on meta, shard, initialise, train, save."""

import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

RANKS = 2


def train(rank, folder):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cuda", (RANKS,))
    with torch.device("meta"):
        net = nn.Sequential(
            nn.Embedding(10, 8), nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 1)
        )
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*net[2:], net):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    net.to_empty(device="cuda")
    for layer in net:
        layer.reset_parameters()
    assert all(p.device == p.to_local().device == torch.device(rank) for p in net.parameters())

    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    tokens, losses = torch.randint(10, (32,), device="cuda"), []
    for _ in range(20):
        loss = (net(tokens).float().squeeze(1) - tokens / 10).square().mean()
        loss.backward()
        assert nn.utils.clip_grad_norm_(net.parameters(), 1.0).full_tensor().item() > 0
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2, losses

    whole = get_model_state_dict(net, options=StateDictOptions(full_state_dict=True))
    assert whole["2.weight"].shape == (16, 8) and whole["2.weight"].is_cuda
    dcp.save(net.state_dict(), checkpoint_id=f"{folder}/saved")
    dcp.load(net.state_dict(), checkpoint_id=f"{folder}/saved")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (folder,), RANKS)
