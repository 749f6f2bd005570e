"""`audit --archive` on files that did not come from `report --bundle`."""

import io
import shutil
import stat
import tarfile
import zipfile

import pytest

from tests.audit.tampering import TABLE_PATH, replace_in_file
from tests.studies import run_cli, run_git


def get_audit_error(archive):
    return run_cli(archive.parent, "audit", "--archive", archive, expected_exit_code=2).stderr


def write_zip(directory, entries):
    with zipfile.ZipFile(directory / "study.zip", "w", zipfile.ZIP_DEFLATED) as archive_file:
        for name, content in entries:
            archive_file.writestr(name, content)
    return directory / "study.zip"


def write_tar(directory, name, file_type=tarfile.REGTYPE, size=0):
    entry = tarfile.TarInfo(name)
    entry.type, entry.linkname, entry.size = file_type, "elsewhere", size
    with tarfile.open(directory / "study.tar.gz", "w:gz") as archive_file:
        archive_file.addfile(entry, io.BytesIO(bytes(size)))
    return directory / "study.tar.gz"


@pytest.mark.parametrize("file_type", ["zip", "tar.gz"])
def test_git_archive_content_is_checked(finished, tmp_path, file_type):
    archive = tmp_path / f"study.{file_type}"
    run_git(finished, "archive", "--prefix=study/", "--output", archive, "HEAD")
    assert "no git history" in run_cli(tmp_path, "audit", "--archive", archive, expected_exit_code=3).stdout
    replace_in_file(finished / TABLE_PATH, '"dropped_items":0', '"dropped_items":1')
    run_git(finished, "commit", "--all", "--message", "Edit")
    run_git(finished, "archive", "--output", archive, "HEAD")
    run_cli(tmp_path, "audit", "--archive", archive, expected_exit_code=1)


@pytest.mark.parametrize("is_gitdir_file", [False, True])
def test_archived_git_directory_and_local_files_are_ignored(finished, tmp_path, is_gitdir_file):
    (finished / "prereg/tiny/local/locations.json").write_text("damaged")
    if is_gitdir_file:
        (finished / ".git").rename(tmp_path / "real.git")
        (finished / ".git").write_text(f"gitdir: {tmp_path / 'real.git'}")
    archive = shutil.make_archive(tmp_path / "study", "zip", finished)
    assert "no git history" in run_cli(tmp_path, "audit", "--archive", archive, expected_exit_code=3).stdout


def test_history_file_must_be_a_git_bundle(finished, tmp_path):
    archive = write_zip(
        tmp_path, [("prereg/tiny/v1.toml", ""), ("history.bundle", f"gitdir: {finished / '.git'}")]
    )
    assert "history.bundle cannot be read" in get_audit_error(archive)


@pytest.mark.parametrize("name", ["../out", "prereg/../../out", "..\\out", "C:out", "{directory}/out"])
def test_path_traversal_is_rejected(tmp_path, monkeypatch, name):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    name = name.format(directory=tmp_path)
    for archive in write_zip(tmp_path, [(name, "x")]), write_tar(tmp_path, name):
        assert "is outside the archive's root" in get_audit_error(archive)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["study.tar.gz", "study.zip"]


def test_links_and_special_files_are_rejected(tmp_path):
    link = zipfile.ZipInfo("prereg")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    assert "is a link" in get_audit_error(write_zip(tmp_path, [(link, "elsewhere")]))
    for file_type in tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE:
        assert "is a link" in get_audit_error(write_tar(tmp_path, "prereg", file_type))


def test_size_errors_state_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("probeshift.audit.archive.MAX_UNPACKED_BYTES", 5000)
    monkeypatch.setattr("probeshift.audit.archive.MAX_FILES", 3)
    assert "limit of 5,000 bytes" in get_audit_error(
        write_zip(tmp_path, [("a", bytes(3000)), ("b", bytes(3000))])
    )
    assert "limit of 5,000 bytes" in get_audit_error(write_tar(tmp_path, "a", size=5001))
    assert "limit of 3 files" in get_audit_error(write_zip(tmp_path, [(name, "") for name in "abcd"]))

    run_git(tmp_path, "init", "--quiet")
    (tmp_path / "zeros").write_bytes(bytes(6000))
    run_git(tmp_path, "add", "zeros")
    run_git(tmp_path, "commit", "--message", "Add")
    run_git(tmp_path, "bundle", "create", "history.bundle", "HEAD")
    archive = write_zip(tmp_path, [("history.bundle", (tmp_path / "history.bundle").read_bytes())])
    assert "its history would unpack" in get_audit_error(archive)


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("names", "expected_message"),
    [
        (["prereg/a", "prereg/a"], "twice"),
        (["prereg", "prereg/a"], "not a valid"),
        (["notes.txt"], "exactly one prereg/"),
        (["one/prereg/a", "two/prereg/a"], "exactly one prereg/"),
    ],
)
def test_ambiguous_archive_layout_is_rejected(tmp_path, names, expected_message):
    assert expected_message in get_audit_error(write_zip(tmp_path, [(name, "x") for name in names]))


def test_corrupt_or_missing_archive_is_rejected(tmp_path):
    for archive in (
        write_zip(tmp_path, [("prereg/a", bytes(range(256)) * 9)]),
        write_tar(tmp_path, "a", size=9000),
    ):
        original = archive.read_bytes()
        for content in b"", b"text", original[: len(original) // 2], original[:45] + bytes(9) + original[54:]:
            archive.write_bytes(content)
            assert "is rejected" in get_audit_error(archive)
    assert "There is no file" in get_audit_error(tmp_path / "absent.zip")
