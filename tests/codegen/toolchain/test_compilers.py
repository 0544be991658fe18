from concurrent.futures import ThreadPoolExecutor

import pytest

from byoc.codegen.errors import ByocError, ToolchainError
from byoc.codegen.gpu import canonical_arch
from byoc.codegen.toolchain import batches, cache, compilers, parallel


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BYOC_CACHE_DIR", str(tmp_path / "a cache, with é"))


def test_an_entry_is_made_once_and_again_if_damaged():
    made = []

    def fetch(_=None):
        return cache.fetch("key", ".bin", lambda path: made.append(path.write_text("whole")))

    (entry,) = set(ThreadPoolExecutor(8).map(fetch, range(8)))
    assert (len(made), cache.usage()) == (1, (1, 5))
    entry.write_text("who")
    assert (fetch().read_text(), len(made)) == ("whole", 2)


def test_an_interrupted_job_leaves_no_entry():
    def interrupted(path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.fetch("key", ".bin", interrupted)
    assert [
        path for path in cache.root().rglob("*") if path.is_file() and path.suffix != ".lock"
    ] == []


def test_the_key_covers_source_architecture_and_included_headers(tmp_path):
    def key(source='#include "outer.h"\n', arch="sm_80"):
        return compilers.device_job(source, arch, include_dirs=[tmp_path]).key

    (tmp_path / "outer.h").write_text('#include "inner.h"\n')
    (tmp_path / "inner.h").write_text("// one\n")
    keys = [key(), key(arch="sm_90a"), key("")]
    assert key() == keys[0]
    (tmp_path / "inner.h").write_text("// two\n")
    assert len({*keys, key()}) == 4


def test_a_failed_compile_names_its_cause_and_its_log():
    jobs = [compilers.device_job(source, "sm_80") for source in ("nonsense here;", "")]
    with pytest.raises(ToolchainError, match=r'nvcc failed: .*"nonsense" is undefined.*\.log'):
        parallel.run_jobs(jobs)
    failed, compiled = parallel.try_jobs(jobs)
    assert isinstance(failed, ToolchainError)
    assert compiled.stat().st_size > 0


def test_a_missing_nvcc_says_what_to_install(monkeypatch):
    monkeypatch.delenv("BYOC_NVCC", raising=False)
    monkeypatch.setattr(compilers.shutil, "which", lambda _: None)
    with pytest.raises(ToolchainError, match=r"nvcc was not found\. Install the `cuda` extra"):
        compilers.find_nvcc()


def test_little_memory_means_one_compiler(monkeypatch):
    monkeypatch.setattr(parallel, "_free_memory", lambda: 1 << 20)
    assert parallel.worker_count() == 1


def test_architecture_names():
    assert list(map(canonical_arch, ["sm_90", "SM90a", "80", "sm_120f"])) == [
        "sm_90a",
        "sm_90a",
        "sm_80",
        "sm_120",
    ]
    with pytest.raises(ByocError, match="cannot build for 'sm_75'"):
        canonical_arch("sm_75")


def _kernel(name, value, more=""):
    head = f'#include "byoc/common/params.h"\n\n{more}struct Config {{ int value = {value}; }};\n'
    return head + f'extern "C" __global__ void {name}(int* out) {{ *out = Config().value; }}\n', [
        name
    ]


def test_kernels_compiled_together_get_a_fatbin_each(monkeypatch):
    monkeypatch.setattr(parallel, "worker_count", lambda: 1)
    merged, ptx = [], compilers.ptx
    monkeypatch.setattr(compilers, "ptx", lambda text, arch: merged.append(text) or ptx(text, arch))
    files = [_kernel("one", 1), _kernel("other", 2), _kernel("apart", 3, "#define value x\n")]
    batches.fill_cache(files, "sm_90a")
    assert ["void one(" in merged[0], "void other(" in merged[0], "apart" in merged[0]] == [1, 1, 0]
    for source, (name,) in files:
        image = compilers.device_job(source, "sm_90a").cached().read_bytes()
        assert [n for n in ("one", "other", "apart") if f".text.{n}".encode() in image] == [name]


def test_a_wrong_kernel_does_not_fail_those_beside_it(monkeypatch):
    monkeypatch.setattr(parallel, "worker_count", lambda: 1)
    files = [_kernel("right", 1), _kernel("wrong", "nonsense")]
    batches.fill_cache(files, "sm_90a")
    right, wrong = parallel.try_jobs([compilers.device_job(text, "sm_90a") for text, _ in files])
    assert right.stat().st_size and "nonsense" in str(wrong)
