"""One of test_parallel.py's four processes: runs every model in FOLDER at each tensor size that includes this rank."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from mtnlg.loader import find_model
from mtnlg.model.attention import CausalBatch
from mtnlg.model.linear import ModelContext
from mtnlg.model.transformer import Model
from mtnlg.parallel.groups import DistributedGroup
from mtnlg.parallel.layout import stage_of
from mtnlg_train.config.recipe import Recipe
from mtnlg_train.layers.microbatch import DecoderMicroBatch
from mtnlg_train.layers.model_chunk import ModelChunk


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
            with torch.no_grad():
                logits = Model(ModelContext(source.config, group)).load(source.weights())(
                    ids.flatten(), CausalBatch(*ids.shape)
                )
            for sequence_parallel in (False, True):
                recipe = Recipe.model_construct(
                    sequence_parallel=sequence_parallel, recompute="selective" if sequence_parallel else "none"
                )
                chunk = ModelChunk(ModelContext(source.config, group), stage_of(source.config), recipe)
                chunk.model.load(source.weights())
                loss = chunk(None, DecoderMicroBatch(ids, targets.view(ids.shape), ids * 0, ids[:, 0])) / len(targets)
                loss.backward()
                gradients = {name: parameter.grad for name, parameter in chunk.model.named_parameters()}
                for name in chunk.partial_gradients():
                    group.all_reduce(gradients[name])
                results[path.name, tp, sequence_parallel] = {
                    "logits": logits,
                    "loss": loss.detach(),
                    "gradients": gradients,
                }
    torch.save(results, folder / f"rank-{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
