"""No listing is stale, whoever wrote. gcsfs and adlfs have stand-ins, since they need their own clouds."""

import pyarrow as pa
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry
from fsspec.spec import AbstractFileSystem

import headrace as hr
from tests.object_stores import Store


class Caching(AbstractFileSystem):
    """Answers from fsspec's cache of listings as both libraries do. At their worst, no write clears it."""

    objects = MemoryFileSystem()

    def ls(self, path, detail=True, **options):
        path = self._strip_protocol(path)
        if (found := self._ls_from_cache(path)) is None:
            found = [each | {"name": each["name"][1:]} for each in self.objects.ls(path)]
            self.dircache[path] = found
        return found if detail else [each["name"] for each in found]

    def _open(self, path, mode="rb", **options):
        return self.objects._open(path, mode)

    def pipe_file(self, path, value, mode="overwrite"):
        self.objects.pipe_file(self._strip_protocol(path), value, mode=mode)

    def cp_file(self, source, target):
        self.objects.cp_file(source, target)

    def rm_file(self, path):
        self.objects.rm_file(path)


class LikeAdlfs(Caching):
    protocol = "az"

    def invalidate_cache(self, path=None):
        self.dircache.clear() if path is None else self.dircache.pop(path, None)


class LikeGcsfs(Caching):
    protocol = "gs"

    def invalidate_cache(self, path=None):
        for key in [key for key in self.dircache if path is None or f"{path}/".startswith(f"{key}/")]:
            del self.dircache[key]


@pytest.fixture(params=[None, LikeAdlfs, LikeGcsfs])
def caching(request, memory, monkeypatch):
    if (kind := request.param) is None:
        return request.getfixturevalue("s3")
    monkeypatch.setitem(_registry, kind.protocol, kind)
    return Store(memory.url.replace("memory", kind.protocol), {}, kind())


def test_we_see_the_writes_of_others_and_they_see_ours(caching):
    theirs, out = caching.system, f"{caching.url}/a/b/out"
    options = {"storage_options": caching.options}
    other_process = type(theirs)(skip_instance_cache=True, **caching.options)

    def they_list(folder):
        return sorted(name.rpartition("/")[2] for name in theirs.ls(folder, detail=False))

    other_process.pipe_file(f"{caching.url}/a/_note", b"")
    assert they_list(f"{caching.url}/a") == ["_note"]
    for files in (2, 1):
        rows = hr.Dataset(pa.table({"id": range(files)}))
        assert rows.to_parquet(out, output_files=files, overwrite=True, **options).num_rows == files
        assert they_list(f"{caching.url}/a") == ["_note", "b"]
        assert they_list(out) == [f"part-0000{number}.parquet" for number in range(files)]

    sources = (f"{caching.url}/a", f"{caching.url}/a/*/*/*.parquet", f"{caching.url}/a/**/*.parquet")
    assert [hr.Dataset(source, **options).num_rows for source in sources] == [1, 1, 1]
    other_process.pipe_file(f"{caching.url}/a/c/d/0.parquet", theirs.cat_file(f"{out}/part-00000.parquet"))
    assert [hr.Dataset(source, **options).num_rows for source in sources] == [2, 2, 2]
