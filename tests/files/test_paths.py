import pytest

from foredraft.files.lines import read_text
from foredraft.files.writing import Journal, atomic_write


@pytest.mark.parametrize(("typed", "place"), [("~/notes.txt", "home/notes.txt"), ("~notes.txt", "~notes.txt")])
def test_a_tilde_is_the_home_folder_or_else_part_of_a_name(tmp_path, monkeypatch, typed, place):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with atomic_write(typed) as temporary:
        temporary.write_text("{}\n")
    assert read_text(typed) == (tmp_path / place).read_text() == "{}\n"
    assert list(Journal(typed).rows()) == [{}]
