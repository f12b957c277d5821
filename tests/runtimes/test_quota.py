"""A container's CPU quota, read from a mock of Linux's files."""

import pytest

import depthwise as dw
from depthwise.runtimes.cpu import quota, threads

UNIFIED = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw"


def version_1(top, folder="/sys/fs/cgroup/cpu,cpuacct"):
    return f"33 25 0:29 {top} {folder} ro - cgroup cgroup rw,cpu,cpuacct"


def limit_1(folder, allowed):
    return {f"{folder}/cpu.cfs_quota_us": allowed, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "mount", "files", "expected"),
    [
        ("0::/", UNIFIED, {"cpu.max": "200000 100000"}, 2),
        ("0::/", UNIFIED, {"cpu.max": "5000 100000"}, 1),
        ("0::/", UNIFIED, {"cpu.max": "125000 50000"}, 3),
        ("0::/", UNIFIED, {"cpu.max": "max 100000"}, None),
        ("0::/", UNIFIED, {"cpu.max": ""}, None),
        ("0::/a/b:c", UNIFIED, {"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "max 100000"}, 3),
        ("0::/a/b", UNIFIED, {"a/cpu.max": "300000 100000", "a/b/cpu.max": "200000 100000"}, 2),
        ("0::/a", UNIFIED, {"other/cpu.max": "100000 100000"}, None),
        ("0::/../a", UNIFIED, {"cpu.max": "100000 100000"}, None),
        ("2:cpu,cpuacct:/a/b\n0::/", version_1("/"), limit_1("cpu,cpuacct/a", 400000), 4),
        ("2:cpu,cpuacct:/a", version_1("/"), limit_1("cpu,cpuacct/a", -1), None),
        ("3:cpuset:/a\n2:cpu,cpuacct:/", version_1("/"), limit_1("cpu,cpuacct/a", 100000), None),
        ("2:cpu,cpuacct:/docker/1", version_1("/docker/1"), limit_1("cpu,cpuacct", 200000), 2),
        ("2:cpu,cpuacct:/docker/1/job", version_1("/docker/1"), limit_1("cpu,cpuacct/job", 200000), 2),
        ("2:cpu,cpuacct:/a", version_1("/", "/sys/fs/cgroup/my\\040cpu"), limit_1("my cpu/a", 200000), 2),
    ],
)
def test_the_tightest_quota_is_found(tmp_path, groups, mount, files, expected):
    texts = {"proc/self/cgroup": groups, "proc/self/mountinfo": f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mount}"}
    for name, text in (texts | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert quota.cores(tmp_path) == expected


@pytest.mark.parametrize("has_empty_files", [False, True])
def test_a_system_without_control_groups_has_no_quota(tmp_path, has_empty_files):
    if has_empty_files:
        (tmp_path / "proc/self").mkdir(parents=True)
        for name in ("cgroup", "mountinfo"):
            (tmp_path / "proc/self" / name).touch()
    assert quota.cores(tmp_path) is None


def test_the_quota_lowers_the_default_count_and_no_count_that_was_asked_for(monkeypatch):
    monkeypatch.setattr(threads, "allowed_cores", lambda: set(range(8)))
    monkeypatch.setattr(threads, "performance_cores", len)
    monkeypatch.setattr(quota, "cores", lambda: 3)
    monkeypatch.delenv("DEPTHWISE_NUM_THREADS", raising=False)
    for count, expected in [(None, 3), (5, 5), (2, 2)]:
        dw.set_num_threads(count)
        assert (dw.get_num_threads(), threads.usable_cores()) == (expected, 3)
