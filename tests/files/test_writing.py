import csv
import errno
import resource
from contextlib import contextmanager

import pytest

from foredraft import InputError
from foredraft.files.writing import Journal, atomic_write, write_csv


@contextmanager
def room_for(size):
    """Writes past `size` bytes of a file fail midway, as on a full disk."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def test_a_failed_write_names_the_file_and_leaves_the_old_one(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("old")
    with pytest.raises(OSError) as caught, room_for(100):
        write_csv(path, ["a"], [["x" * 500]])
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    path, link = tmp_path / "private.txt", tmp_path / "link.txt"
    path.touch(0o600)
    link.symlink_to(path)
    with atomic_write(link) as temporary:
        temporary.write_text("new")
        assert path.read_text() == ""
    assert (path.read_text(), path.stat().st_mode & 0o777, link.is_symlink()) == ("new", 0o600, True)


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+1", "-1+A1", "@SUM(A1)", "\t=1", " =1", "\r=1"]
    write_csv(tmp_path / "new" / "a.csv", ["=head"], [formulas, [-1.5, 'a,"b"\n=c', None]])
    with open(tmp_path / "new" / "a.csv", newline="") as file:
        assert list(csv.reader(file)) == [["'=head"], [f"'{cell}" for cell in formulas], ["-1.5", 'a,"b"\n=c', ""]]


def test_a_journal_cut_at_any_byte_resumes_to_the_same_file(tmp_path):
    path, rows = tmp_path / "out.jsonl", [{"n": n, "text": "é\n{}"} for n in range(3)]
    with Journal(path) as journal:
        for row in rows:
            journal.append(row)
    whole = path.read_bytes()
    for size in range(len(whole) - 1):
        path.write_bytes(whole[:size])
        with Journal(path) as journal:
            for row in rows[len(list(journal.rows())) :]:
                journal.append(row)
        assert path.read_bytes() == whole


def test_a_full_disk_leaves_only_whole_rows(tmp_path):
    with Journal(tmp_path / "out.jsonl") as journal:
        journal.append({"n": 1})
        with pytest.raises(OSError, match=r"out\.jsonl"), room_for(20):
            journal.append({"text": "x" * 50})
        assert journal.path.read_text() == '{"n": 1}\n'
        journal.append({"n": 2})
        assert list(journal.rows()) == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("content", ["my notes", "{my notes}", '{"n": 1}\n{broken\n{"n": 2}\n', "[1]\n"])
def test_a_foreign_file_is_refused_and_left_alone(tmp_path, content):
    path = tmp_path / "notes.txt"
    path.write_text(content)
    with pytest.raises(InputError, match="not a row that Foredraft wrote"), Journal(path) as journal:
        journal.append({"n": 1})
    assert path.read_text() == content


def test_a_second_writer_is_refused(tmp_path):
    with Journal(tmp_path / "a"), pytest.raises(InputError, match="another process is writing"):
        Journal(tmp_path / "a").append({})
