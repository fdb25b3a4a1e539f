import dataclasses
import hashlib
import os
import random
import subprocess
import tarfile
import threading
import tracemalloc

import pytest

from asynccontainer.errors import Error
from asynccontainer.images.layers import writer
from tests.images.layers.stack import in_chunks
from tests.support.images import COMPRESSORS, Layer, digest_of, entry, file, layer, tar

DATA = random.Random(1).randbytes(1_500_001)
ARCHIVE = tar(file("first", "one"), file("last", DATA))
DATA_END = ARCHIVE.index(DATA) + len(DATA)

each_compression = pytest.mark.parametrize("compression", COMPRESSORS)


@each_compression
@pytest.mark.parametrize("end", [DATA_END, DATA_END + 5, DATA_END + 700, None])
def test_a_tar_may_stop_after_its_last_data(stack, compression, end):
    root = stack.unpack(Layer.of(ARCHIVE[:end], compression))
    assert (root / "last").read_bytes() == DATA
    assert stack.size == len(DATA) + 3


@each_compression
def test_a_tar_cut_inside_a_file_is_refused(stack, compression):
    with pytest.raises(Error, match="cut short in 'last'"):
        stack.unpack(Layer.of(ARCHIVE[: DATA_END - 1], compression))


@each_compression
@pytest.mark.parametrize("archive", [b"", bytes(1024)], ids=["nothing", "end blocks"])
def test_a_layer_may_be_empty(stack, compression, archive):
    assert os.listdir(stack.unpack(Layer.of(archive, compression))) == []


@each_compression
def test_chunks_may_have_any_size(stack, compression):
    small = layer(file("f", "data"), compression=compression)
    chunks = iter([b"", *in_chunks(small.blob, 1), b""])
    assert (stack.unpack(small, chunks=chunks) / "f").read_text() == "data"
    large = Layer.of(ARCHIVE, compression)
    assert (stack.unpack(large, chunks=iter([large.blob])) / "last").read_bytes() == DATA


@pytest.mark.parametrize(
    ("compression", "filler"), [("gzip", b""), ("zstd", b"\x50\x2a\x4d\x18\x03\0\0\0abc")]
)
def test_a_blob_may_have_many_members(stack, compression, filler):
    members = map(COMPRESSORS[compression], in_chunks(ARCHIVE, 100_003))
    blob = filler + filler.join(members) + filler
    assert (stack.unpack(Layer(blob, digest_of(ARCHIVE), "")) / "last").read_bytes() == DATA


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_damaged_compression_is_named(stack, compression):
    good = Layer.of(ARCHIVE, compression)
    with pytest.raises(Error, match=f"{compression} stream is cut short"):
        stack.unpack(dataclasses.replace(good, blob=good.blob[:-2]))
    with pytest.raises(Error, match=f"{compression} stream (is damaged|cannot be read)"):
        stack.unpack(dataclasses.replace(good, blob=good.blob + b"something else"))


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        (b"<html>Not found</html>", "not a tar archive"),
        (b"\xfd7zXZ\0" + DATA, "not a tar archive"),
        (ARCHIVE[:1024] + b"?" + ARCHIVE[1025:], "header after 'first' is damaged"),
        (ARCHIVE[:1100], "header after 'first' is damaged"),
        (tar(entry("x", tarfile.XHDTYPE, b"0 a=b\n"), file("f")), "header is invalid"),
        (tar(file("a" * 200 + "\0b")), "header is invalid"),
        (tar(file("a" * (1 << 20))), "header is over 1 MiB"),
        (tar(entry("volume", b"M")), "'volume' has the unknown tar type 'M'"),
        (tar(file("f", uid=2**32 - 1)), "'f' has an owner that Linux cannot represent"),
        (tar(file("f"), file("f/g")), "cannot write 'f/g': Not a directory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_is_explained(stack, archive, message):
    with pytest.raises(Error, match=message):
        stack.unpack(Layer.of(archive))


def test_the_diff_id_covers_every_byte(stack):
    longer = dataclasses.replace(Layer.of(ARCHIVE + b"more"), diff_id=digest_of(ARCHIVE))
    with pytest.raises(Error, match=f"{digest_of(ARCHIVE + b'more')}.* diff_id {longer.diff_id}"):
        stack.unpack(longer)
    with pytest.raises(Error, match="invalid diff_id"):
        stack.unpack(dataclasses.replace(longer, diff_id="md5:00"))
    sha512 = f"sha512:{hashlib.sha512(ARCHIVE).hexdigest()}"
    assert (stack.unpack(Layer(ARCHIVE, sha512, "")) / "first").read_text() == "one"


@pytest.mark.parametrize("blob", [ARCHIVE, DATA * 9], ids=["sound", "garbage"])
def test_the_sources_verdict_comes_first_and_no_thread_stays(stack, blob):
    def source():
        yield from in_chunks(blob, 100_000)
        raise LookupError("wrong digest")

    before = set(threading.enumerate())
    with pytest.raises(LookupError, match="wrong digest"):
        stack.unpack(Layer.of(blob, "plain"), chunks=source())
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("start", [tar(), tar(file("empty"))[:512]], ids=["end", "entry"])
@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_an_endless_blob_stops_at_the_limit(stack, compression, start):
    def endless():
        yield COMPRESSORS[compression](start)
        zeros = COMPRESSORS[compression](bytes(1 << 20))
        while True:
            yield zeros

    with pytest.raises(Error, match="past the limit of 5,000,000 bytes"):
        stack.unpack(layer(), max_size=5_000_000, chunks=endless())


def test_a_file_past_the_limit_is_refused_by_its_header(stack):
    info, _ = file("huge", size=1 << 40)
    with pytest.raises(Error, match="past the limit"):
        stack.unpack(Layer.of(info.tobuf()))


def test_implicit_directories_count_as_entries(stack, monkeypatch):
    monkeypatch.setattr(writer, "MAX_ENTRIES", 5)
    assert (stack.unpack(layer(file("a/b/c/d/f"))) / "a/b/c/d/f").exists()
    with pytest.raises(Error, match="past the limit of 5 entries"):
        stack.unpack(layer(file("a/b/c/d/e/f")))


def test_an_endless_gzip_header_is_refused(stack):
    with pytest.raises(Error, match="gzip stream is damaged"):
        stack.unpack(Layer(b"\x1f\x8b\x08\x08" + b"n" * (20 << 20), digest_of(b""), ""))


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_memory_does_not_grow_with_the_layer(stack, compression):
    zeros = layer(file("zeros", bytes(64 << 20)), compression=compression)
    tracemalloc.start()
    try:
        stack.unpack(zeros)
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("version", ["gnu", "0.0", "0.1", "1.0"])
def test_sparse_files_keep_their_holes(stack, version):
    source = stack.new_directory()
    with open(source / "holes", "wb") as holes:
        for number in range(1, 61):
            holes.seek(number << 17)
            holes.write(b"run %d" % number)
        holes.truncate(10 << 20)
    (source / "next").write_text("after")
    flags = ["--format=gnu"] if version == "gnu" else ["-Hposix", f"--sparse-version={version}"]
    archive = subprocess.check_output(["tar", "-cS", *flags, "holes", "next"], cwd=source)
    root = stack.unpack(Layer.of(archive), max_size=1 << 20)
    assert (root / "holes").read_bytes() == (source / "holes").read_bytes()
    assert (root / "holes").stat().st_blocks * 512 < 1 << 20
    assert (root / "next").read_text() == "after"


@pytest.mark.parametrize("extents", ["0,2", "0,5", "8,4", "2,2,0,2", "-1,4", "0,4,1", "x"])
def test_a_sparse_map_must_fit_its_data(stack, extents):
    sparse = file("f", "data", pax_headers={"GNU.sparse.size": "10", "GNU.sparse.map": extents})
    with pytest.raises(Error, match="header is invalid, at or after 'f'"):
        stack.unpack(layer(sparse))
