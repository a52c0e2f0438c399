import bz2
import gc
import gzip
import lzma
import os
import pickle
import subprocess
import tarfile
import zipfile
from tarfile import DIRTYPE, FIFOTYPE, LNKTYPE, SYMTYPE

import pytest

from readers import CorruptDataError, DataprepError, open_reader
from readers.errors import UnreadableFileError
from tests.archives import sorted_files, write_tar
from tests.stored import read_all

COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}


def files_of(source, **options):
    return [(row["filename"], row["data"]) for row in read_all(open_reader(source, **options), 3)]


@pytest.mark.parametrize("compression", ["", *COMPRESSORS])
@pytest.mark.parametrize("dialect", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_names_come_through(tmp_path, compression, dialect):
    files = [
        ("a/same", b"first"),
        ("a/same", b"second"),
        ("deep/" * 60 + "x" * 150, b"long"),
        ("数字/é ü.png", b""),
        ("../outside", b"x" * 512),
        ("/absolute", b"x" * 513),
    ]
    tar = write_tar(tmp_path / "x.tar", files, f"w:{compression}", format=dialect)
    assert files_of(tar) == files
    assert os.listdir(tmp_path) == ["x.tar"]


def test_a_ustar_prefix_and_a_name_that_is_not_utf8(tmp_path):
    files = [("p" * 120 + "/name", b"1"), (os.fsdecode(b"caf\xe9"), b"2")]
    assert files_of(write_tar(tmp_path / "x.tar", files, format=tarfile.USTAR_FORMAT)) == files


@pytest.mark.parametrize("name", ["sample.tgz", "mpdata.tar", "compressed.tar"])
def test_outside_tars_read_as_tarfile_reads_them(shared_data, name):
    with tarfile.open(shared_data / "tars" / name) as tar:
        expected = [(m.name, tar.extractfile(m).read()) for m in tar if m.isfile()]
    assert files_of(shared_data / "tars" / name) == expected


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_links_and_what_is_skipped(tmp_path, mode):
    entries = [
        ("./d", DIRTYPE, ""),
        ("./d/x", b"old"),
        ("./d/._x", b"fork"),
        ("./.git/blob", b"hidden"),
        ("./hard", LNKTYPE, "./d/x"),
        ("./d/forward", SYMTYPE, "../e/later"),
        ("./d/x", b"new"),
        ("./soft", SYMTYPE, "d/x"),
        ("./folder", SYMTYPE, "e"),
        ("./through", SYMTYPE, "folder/later"),
        ("./to-hard", SYMTYPE, "hard"),
        ("./from-hidden", LNKTYPE, "./.git/blob"),
        ("./loop", SYMTYPE, "loop"),
        ("./out", SYMTYPE, "../d/x"),
        ("./root", SYMTYPE, "/d/x"),
        ("./pipe", FIFOTYPE, ""),
        ("./e/later", b"later"),
    ]
    tar = write_tar(tmp_path / "x.tar", entries, mode)
    assert [(name[2:], data) for name, data in files_of(tar)] == [
        ("d/x", b"old"),
        ("hard", b"old"),
        ("d/forward", b"later"),
        ("d/x", b"new"),
        ("soft", b"new"),
        ("through", b"later"),
        ("to-hard", b"old"),
        ("from-hidden", b"hidden"),
        ("e/later", b"later"),
    ]
    assert open_reader(tar).skipped == {
        "dot files": 2,
        "links to folders or to nothing in the archive": 4,
        "devices and other special entries": 1,
    }
    assert ("./d/._x", b"fork") in files_of(tar, dot_files="true")


def test_a_hard_link_to_nothing_is_damage(tmp_path):
    with pytest.raises(CorruptDataError, match="hard link names 'gone'"):
        files_of(write_tar(tmp_path / "x.tar", [("a", b"1"), ("b", LNKTYPE, "gone")]))


def test_a_cut_or_damaged_tar_is_never_short(tmp_path):
    files = [("a", b"1" * 600), ("b" * 200, b""), ("c", b"3" * 512)]
    tar = write_tar(tmp_path / "x.tar", files)
    whole = tar.read_bytes()
    with tarfile.open(tar) as oracle:
        headers = sorted({at for m in oracle for at in (m.offset, m.offset_data - 512)})
    end = headers[-1] + 1024
    cuts = [whole[:size] for size in range(0, end + 512, 128)]
    flips = [whole[: at + 3] + b"?" + whole[at + 4 :] for at in headers]
    wiped = [whole[:at] + bytes(512) + whole[at + 512 :] for at in headers]
    for damaged in cuts + flips + wiped + [whole + b"garbage"]:
        tar.write_bytes(damaged)
        with pytest.raises(CorruptDataError, match=r"x\.tar: at offset \d+"):
            files_of(tar)


@pytest.mark.parametrize("compression", ["", *COMPRESSORS])
def test_joined_archives_are_read_whole(tmp_path, compression):
    halves = [sorted_files(5, seed=seed) for seed in (1, 2)]
    pack = COMPRESSORS.get(compression, bytes)
    first, second = (pack(write_tar(tmp_path / "half", half).read_bytes()) for half in halves)
    tar = tmp_path / "x.tar"
    tar.write_bytes(first + second)
    assert files_of(tar) == halves[0] + halves[1]
    if compression:
        for damaged in (first[:-5], first + second[:-5], first + b"?" + second[1:]):
            tar.write_bytes(damaged)
            with pytest.raises(CorruptDataError, match="cut or damaged"):
                files_of(tar)


def test_bombs_and_sparse_files_are_refused(tmp_path, monkeypatch):
    with open(tmp_path / "holes", "wb") as file:
        file.truncate(4 << 20)
    for dialect in ("gnu", "pax"):
        subprocess.run(
            ["tar", "-cSf", "s.tar", f"--format={dialect}", "holes"], cwd=tmp_path, check=True
        )
        with pytest.raises(DataprepError, match="sparse"):
            files_of(tmp_path / "s.tar")
    monkeypatch.setattr("readers.io.compressed.INFLATION_ALLOWANCE_BYTES", 1 << 20)
    with zipfile.ZipFile(tmp_path / "b.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "holes", "holes")
    for bomb in (
        write_tar(tmp_path / "b.tbz", [("a", bytes(4 << 20))], "w:bz2"),
        tmp_path / "b.zip",
    ):
        with pytest.raises(DataprepError, match="decompression bomb"):
            files_of(bomb)


def test_an_inflated_copy_is_shared_and_then_cleared(tmp_path):
    files = sorted_files(10)
    reader = open_reader(write_tar(tmp_path / "x.tgz", files, "w:gz"))
    spool = reader._listed.copies[0]
    copy = pickle.loads(pickle.dumps(reader))
    assert copy._listed.copies == [spool]
    del reader
    gc.collect()
    assert not os.path.exists(spool)
    assert [(row["filename"], row["data"]) for row in read_all(copy)] == files


def test_many_tars_in_natural_order_share_their_classes(tmp_path):
    write_tar(tmp_path / "p-10.tar", [("10/c", b"3"), ("top", b"4")])
    write_tar(tmp_path / "p-2.tar", [("9/a", b"1"), ("10/b", b"2")])
    for source in (tmp_path, f"{tmp_path}/p-*.tar"):
        reader = open_reader(source)
        rows = [(row["data"], row["label"]) for row in read_all(reader)]
        assert rows == [(b"1", 0), (b"2", 1), (b"3", 1), (b"4", None)]
        assert reader.metadata.class_names == ["9", "10"]


def test_zips(tmp_path):
    files = sorted_files(10)
    path = tmp_path / "x.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.mkdir("set")
        for number, (name, data) in enumerate([*files, ("__MACOSX/set/._a", b"fork")]):
            archive.writestr(name, data, zipfile.ZIP_DEFLATED if number else zipfile.ZIP_STORED)
    assert files_of(path) == files
    whole = path.read_bytes()
    (tmp_path / "flipped.zip").write_bytes(whole.replace(files[0][1], bytes(len(files[0][1]))))
    (tmp_path / "cut.zip").write_bytes(whole[:-30])
    with pytest.raises(UnreadableFileError, match=f"{files[0][0]} can't be read"):
        files_of(tmp_path / "flipped.zip")
    with pytest.raises(CorruptDataError, match="directory is cut"):
        files_of(tmp_path / "cut.zip")


def test_folders(tmp_path):
    for name in ("cat/1.jpg", "cat/.DS_Store", "dog/10.jpg", "dog/_9.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    expected = [(name, name.encode()) for name in ("cat/1.jpg", "dog/10.jpg", "dog/_9.jpg")]
    for source in (tmp_path, [tmp_path / "cat", tmp_path / "dog"], f"{tmp_path}/*/*.jpg"):
        assert files_of(source) == expected
    assert open_reader(tmp_path).skipped == {"dot files": 1}
    with pytest.raises(DataprepError, match="named twice"):
        files_of([tmp_path, tmp_path / "cat"])
    (tmp_path / "dog" / "up").symlink_to(tmp_path)
    with pytest.raises(DataprepError, match="links to a folder that holds it"):
        files_of(tmp_path)


def test_the_webdataset_sample_has_90_samples(shared_data):
    samples = read_all(open_reader(shared_data / "tars" / "sample.tgz", group_by_key=True), 7)
    with tarfile.open(shared_data / "tars" / "sample.tgz") as tar:
        expected = {member.name: tar.extractfile(member).read() for member in tar}
    assert len(samples) == 90
    assert {f"{s['__key__']}.{e}": s[e] for s in samples for e in ("png", "cls")} == expected


def test_grouping_never_gives_silent_halves(tmp_path):
    names = ["v1.2/a.JPG", "v1.2/b.jpg", "v1.2/c.jpg", "README", "v1.2/b.seg.cls", "v1.2/a.seg.cls"]
    tar = write_tar(tmp_path / "x.tar", [(name, name[-9:].encode()) for name in names])
    reader = open_reader(tar, group_by_key=True)
    assert read_all(reader) == [
        {"__key__": "v1.2/a", "jpg": b"1.2/a.JPG", "seg.cls": b"a.seg.cls"},
        {"__key__": "v1.2/b", "jpg": b"1.2/b.jpg", "seg.cls": b"b.seg.cls"},
        {"__key__": "v1.2/c", "jpg": b"1.2/c.jpg", "seg.cls": None},
    ]
    assert reader.skipped == {"files without an extension": 1}
    with pytest.raises(DataprepError, match="has two 'jpg' files"):
        files_of(write_tar(tmp_path / "twice.tar", [("a.jpg", b"1")] * 2), group_by_key=True)
    halves = [write_tar(tmp_path / f"{e}.tar", [(f"a.{e}", b"1")]) for e in ("jpg", "cls")]
    with pytest.raises(DataprepError, match="Samples don't span sources"):
        files_of(halves, group_by_key=True)


@pytest.mark.parametrize("compression", ["", "gz"])
def test_runs_of_small_files_hide_no_other_entry(tmp_path, compression):
    files = sorted_files(1500, size=400)
    files[300], files[400] = ("long/" * 30 + "name", b"prefix"), ("a/large", bytes(300_000))
    entries = list(files)
    entries[1300:1300] = [("a/link", LNKTYPE, files[50][0])]
    files[1300:1300] = [("a/link", files[50][1])]
    for at, name in ((1100, "a/Thumbs.db"), (800, "__MACOSX/a"), (500, ".hidden"), (200, "b/")):
        entries.insert(at, (name, b""))
    tar = write_tar(tmp_path / "in.tar", entries, f"w:{compression}", format=tarfile.USTAR_FORMAT)
    reader = open_reader(tar, reader="tar")
    assert [(row["filename"], row["data"]) for row in read_all(reader, 500)] == files
    assert reader.skipped == {"system files": 2, "dot files": 1}


def test_a_damaged_header_among_small_files_is_refused(tmp_path):
    tar = write_tar(tmp_path / "in.tar", sorted_files(200))
    data = bytearray(tar.read_bytes())
    data[150 * 1024 + 5] ^= 1
    tar.write_bytes(data)
    with pytest.raises(CorruptDataError, match="header here is damaged"):
        files_of(tar, reader="tar")
