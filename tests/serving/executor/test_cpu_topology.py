import pytest

from mtnlg_serve.executor.cpu_topology import Machine, Placement, inspect_machine, place_ranks

TWO_NODES = Machine([[0, 1, 2, 3], [4, 5, 6, 7]], None, 1 << 30)


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


def test_cores_are_counted_once_and_grouped_by_node_within_the_affinity(tmp_path):
    for cpu in range(8):
        folder = f"sys/devices/system/cpu/cpu{cpu}"
        siblings = f"{cpu % 4},{cpu % 4 + 4}\n"
        write(tmp_path, {f"{folder}/topology/thread_siblings_list": siblings, f"{folder}/node{cpu % 2}": ""})
    assert inspect_machine(tmp_path, allowed={0, 1, 2, 4, 5, 7}).nodes == [[0, 2], [1, 7]]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app\n",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000\n",
            "sys/fs/cgroup/pod/app/memory.max": "5096\n",
            "sys/fs/cgroup/pod/app/memory.stat": "anon 1000\nfile 700\n",
        },
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/app\n2:memory:/app\n",
            "sys/fs/cgroup/cpu,cpuacct/app/cpu.cfs_quota_us": "200000\n",
            "sys/fs/cgroup/cpu,cpuacct/app/cpu.cfs_period_us": "100000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
            "sys/fs/cgroup/memory/app/memory.limit_in_bytes": "4596\n",
            "sys/fs/cgroup/memory/app/memory.stat": "rss 20\ntotal_rss 500\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_are_honoured(tmp_path, files):
    write(tmp_path, files | {"proc/meminfo": "MemAvailable:  100 kB\n"})
    machine = inspect_machine(tmp_path, allowed=set(range(16)))
    assert (machine.quota, machine.memory) == (2, 4096)
    assert place_ranks(machine, 1, None) == [Placement(2, (), ())]


def test_ranks_that_fill_the_machine_get_cores_of_their_own():
    assert place_ranks(TWO_NODES, 1, None) == [Placement(8, tuple(range(8)), ())]
    assert [placement.cores for placement in place_ranks(TWO_NODES, 2, None)] == [(0, 1, 2, 3), (4, 5, 6, 7)]
    assert [placement.threads for placement in place_ranks(TWO_NODES, 3, None)] == [2, 2, 2]


def test_ranks_with_cores_to_spare_are_bound_only_to_their_node():
    assert place_ranks(TWO_NODES, 2, 2) == [Placement(1, (), (0, 1, 2, 3)), Placement(1, (), (4, 5, 6, 7))]


@pytest.mark.parametrize(("tp", "threads"), [(12, None), (2, 9)])
def test_nothing_is_bound_where_threads_outnumber_cores(tp, threads):
    placements = place_ranks(TWO_NODES, tp, threads)
    assert all(placement.threads >= 1 and not placement.cores and not placement.affinity for placement in placements)
