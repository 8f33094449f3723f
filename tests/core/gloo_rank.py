"""One of test_parallel.py's four processes: runs every model in FOLDER at each tensor size that includes this rank."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from mtnlg.attention import CausalBatch
from mtnlg.group import DistributedGroup
from mtnlg.loss import token_losses
from mtnlg.model import Model
from mtnlg.parallel import Parts
from mtnlg.source import find_model


def main(folder, rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=4)
    groups = {tp: dist.new_group(list(range(tp))) for tp in (1, 2, 3, 4)}
    ids, targets = torch.load(folder / "batch.pt")
    results = {}
    for path in sorted((folder / "models").iterdir()):
        source = find_model(path)
        for tp in range(rank + 1, 5):
            group = DistributedGroup(groups[tp])
            model = Model(Parts(source.config, group)).load(source.weights())
            logits = model(ids.flatten(), CausalBatch(*ids.shape))
            losses = token_losses(logits, targets, model.head.ids, group)
            losses.mean().backward()
            gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
            results[path.name, tp] = {"logits": logits.detach(), "losses": losses.detach(), "gradients": gradients}
    torch.save(results, folder / f"rank-{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
