import torch

from mtnlg_serve.backends.cpu.library import library_path
from mtnlg_serve.backends.cpu.native import Kernels
from mtnlg_serve.backends.cpu.shm_all_reduce import SharedMemoryGroup
from support.cpu_models import on_ranks


def test_collectives_of_any_size_and_type_reach_every_rank():
    generator = torch.Generator().manual_seed(0)
    shapes = [((3, 1), torch.float64), ((3, 37, 1001), torch.float32), ((3, 2, 5), torch.int64), ((3, 0), torch.int32)]
    cases = [torch.randint(-99, 99, shape, generator=generator).to(dtype) for shape, dtype in shapes] * 20

    def work(rank_info):
        group, results = SharedMemoryGroup(Kernels(library_path("portable"), 1), rank_info, rows=1, width=1), []
        for case in cases:
            total, top = case[rank_info.rank].clone(), case[rank_info.rank].clone()
            group.all_reduce(total)
            group.all_reduce(top, "max")
            results.append((total, top, group.all_gather(case[rank_info.rank])))
        return results

    expected = [(case.sum(0, dtype=case.dtype), case.amax(0), case) for case in cases]
    torch.testing.assert_close(on_ranks(3, work), [expected] * 3, atol=0, rtol=0)
