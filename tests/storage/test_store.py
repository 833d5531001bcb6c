import errno
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from edgediag.spec.errors import InputError
from edgediag.storage import atomic
from edgediag.storage.bundle import MANIFEST, check_destination, open_bundle, write_bundle
from edgediag.storage.page import PAGE
from tests.storage.directories import list_names, make_page_renderer, read_contents
from tests.tiny_bundle import make_tiny_bundle_parts, write_tiny_bundle


@pytest.fixture
def bundle(tmp_path):
    return write_tiny_bundle(tmp_path / "edge")


@pytest.fixture(scope="module")
def shared_bundle(tmp_path_factory):
    return write_tiny_bundle(tmp_path_factory.mktemp("store") / "edge")


def test_a_bundle_opens_as_it_was_written(tmp_path):
    manifest, files = make_tiny_bundle_parts()
    write_bundle(tmp_path / "new" / "edge", manifest, files)
    opened = open_bundle(tmp_path / "new" / "edge")
    assert replace(opened.manifest, checksums={}) == manifest
    assert {name: opened.read(name) for name in files} == files
    assert list_names(tmp_path / "new") == ["edge"]


@given(data=st.data(), cut=st.booleans(), in_manifest=st.booleans())
def test_modified_or_truncated_file_is_rejected_by_name(shared_bundle, data, cut, in_manifest):
    name = MANIFEST if in_manifest else data.draw(st.sampled_from(sorted(shared_bundle.manifest.checksums)))
    file = shared_bundle.path / name
    original = file.read_bytes()
    offset = len(original) - 1 - data.draw(st.integers(0, len(original) - 1))
    changed = bytes([original[offset] ^ data.draw(st.integers(1, 255))])
    file.write_bytes(original[:offset] + (b"" if cut else changed + original[offset + 1 :]))
    try:
        with pytest.raises(InputError) as error:
            open_bundle(shared_bundle.path)
    finally:
        file.write_bytes(original)
    assert name in str(error.value)


def test_a_file_changed_after_opening_is_refused(bundle):
    (bundle.path / "vibration.graph").write_bytes(b"other")
    with pytest.raises(InputError, match=r"vibration\.graph was changed"):
        bundle.read("vibration.graph")


def test_only_the_teacher_files_are_optional(bundle):
    shutil.rmtree(bundle.path / "teacher")
    assert not open_bundle(bundle.path).has_file("teacher/vibration.onnx")
    (bundle.path / "acoustic.int8.onnx").unlink()
    with pytest.raises(InputError, match=r"acoustic\.int8\.onnx is missing"):
        open_bundle(bundle.path)


def test_a_newer_format_says_to_upgrade(tmp_path):
    (tmp_path / MANIFEST).write_text('{"format_version": 99, "checksums": ["all", "new"]}')
    with pytest.raises(InputError, match="Upgrade edgediag"):
        open_bundle(tmp_path)


@pytest.mark.parametrize("name", ["../beside", "/absolute", "a/../../beside", "..\\beside", "C:beside", ""])
def test_path_outside_the_bundle_is_rejected(tmp_path, name):
    manifest, files = make_tiny_bundle_parts()
    with pytest.raises(ValueError, match="must be relative paths inside the bundle"):
        write_bundle(tmp_path / "edge", manifest, files | {name: b""})
    manifest.modes["vibration"] = replace(manifest.modes["vibration"], graph_path=name)
    with pytest.raises(InputError, match="inside the bundle"):
        write_bundle(tmp_path / "edge", manifest, files)
    assert list_names(tmp_path) == []


def test_symlink_out_of_the_bundle_is_rejected(bundle, tmp_path):
    inside = bundle.path / "vibration.graph"
    inside.symlink_to(inside.rename(tmp_path / "outside"))
    with pytest.raises(InputError, match="link out of the bundle"):
        open_bundle(bundle.path)


@pytest.mark.parametrize("exchange", [True, False])
def test_force_replaces_the_bundle_and_keeps_the_users_files(bundle, monkeypatch, exchange):
    if not exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    (bundle.path / "teacher" / "notes.txt").write_text("mine")
    manifest, files = make_tiny_bundle_parts(left_out=["acoustic"])
    with pytest.raises(InputError, match="force=True"):
        write_bundle(bundle.path, manifest, files)
    write_bundle(bundle.path, manifest, files, force=True)
    assert set(read_contents(bundle.path)) == {*files, MANIFEST, "teacher/notes.txt"}
    assert list_names(bundle.path.parent) == ["edge"]


def test_a_users_file_is_not_overwritten_by_a_new_one_of_its_name(tmp_path):
    old = write_tiny_bundle(tmp_path / "edge", left_out=["acoustic"])
    (old.path / "acoustic.graph").write_text("mine")
    before = read_contents(old.path)
    with pytest.raises(InputError, match="Move it away"):
        write_bundle(old.path, *make_tiny_bundle_parts(), force=True)
    assert read_contents(old.path) == before


def test_destination_that_is_not_a_bundle_is_never_replaced(tmp_path):
    (tmp_path / MANIFEST).write_text('{"name": "a web app"}')
    for path in (tmp_path, tmp_path / MANIFEST):
        with pytest.raises(InputError, match="not a bundle"):
            check_destination(path, force=True)
    with pytest.raises(InputError, match="Cannot write"):
        check_destination(tmp_path / MANIFEST / "edge", force=True)


def test_empty_directory_is_a_valid_destination(tmp_path):
    assert open_bundle(write_tiny_bundle(tmp_path).path).manifest.window


@pytest.mark.parametrize("files_written", [0, 5, 12])
def test_full_disk_leaves_the_old_bundle_intact(bundle, monkeypatch, files_written):
    before, successful_writes = read_contents(bundle.path), iter(range(files_written))

    def fail_fsync(_):
        assert read_contents(bundle.path) == before  # what a kill at this moment would leave
        if next(successful_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(InputError, match="No space left"):
        write_bundle(bundle.path, *make_tiny_bundle_parts(window=128), force=True)
    assert read_contents(bundle.path) == before
    assert list_names(bundle.path.parent) == ["edge"]


def test_force_replaces_or_drops_the_report_but_not_a_users_page_of_its_name(tmp_path):
    page = write_bundle(tmp_path / "edge", *make_tiny_bundle_parts(), page=make_page_renderer("old")).path / PAGE
    write_bundle(page.parent, *make_tiny_bundle_parts(), force=True, page=make_page_renderer("new"))
    assert page.read_text().endswith("new")
    write_bundle(page.parent, *make_tiny_bundle_parts(), force=True)
    assert not page.exists()
    page.write_text("<p>mine")
    with pytest.raises(InputError, match=r"report\.html is not part of the old bundle"):
        check_destination(page.parent, force=True)
