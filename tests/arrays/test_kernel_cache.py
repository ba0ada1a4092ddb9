"""Compiled kernels are kept on disk, and nothing that happens there stops a run."""

import os
import subprocess
import sys

PROGRAM = """
import resource, signal, sys
from infeed.arrays.kernels import kernel

if len(sys.argv) > 1:  # as on a full disk
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]), int(sys.argv[1])))


@kernel
def answer():
    return {}


print(answer(), sum(answer.stats.cache_hits.values()))
"""


def test_a_damaged_cache_is_made_anew_and_a_full_disk_leaves_no_stale_code(tmp_path):
    def run(*limit):
        command, environment = [sys.executable, program, *limit], os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output(command, env=environment, text=True).strip()

    (program := tmp_path / "program.py").write_text(PROGRAM.format(1))
    run()
    for pattern in ("*.nbi", "*.nbc"):
        (damaged,) = tmp_path.rglob(pattern)
        damaged.write_bytes(b"")
        assert run() == "1 0"
    assert run() == "1 1"
    program.write_text(PROGRAM.format(22))
    (index,) = tmp_path.rglob("*.nbi")
    assert (run(str(index.stat().st_size + 100)), run()) == ("22 0", "22 0")


def test_an_epoch_with_cached_kernels_does_not_load_the_compiler():
    program = """
import sys, infeed
loader = infeed.Loader([[1] * n for n in range(1, 99)], infeed.Pack(128), collate=infeed.CausalLM())
print(sum(batch["input_ids"].sum() for batch in loader), "numba.np.arraymath" in sys.modules)
"""
    printed = [subprocess.check_output([sys.executable, "-c", program], text=True).split() for _ in range(2)]
    assert printed[1] == [str(sum(range(99))), "False"]


SMALL_EPOCH = "import infeed; print(len(list(infeed.Loader([[1], [2]], infeed.Fixed(1)))))"


def test_a_numba_of_an_unknown_version_is_used_through_its_public_cache(tmp_path):
    program = f"import numba; numba.version_info = numba.version_info._replace(short=(9, 0)); {SMALL_EPOCH}"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "2\n"
    assert list(tmp_path.rglob("*.nbc"))


def test_numba_without_its_compiler_is_named_as_the_cause():
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    run = subprocess.run([sys.executable, "-c", SMALL_EPOCH], env=environment, capture_output=True, text=True)
    assert "NUMBA_DISABLE_JIT is set. Unset it" in run.stderr.splitlines()[-1]
