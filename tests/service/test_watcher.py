import logging
from functools import partial

import numpy as np
import pytest
from pydicom import dcmread, dcmwrite, uid
from pydicom.fileset import FileSet
from sqlalchemy import func, select

from contournode.service.node import Node
from contournode.service.receive.watcher import INCOMPLETE_FILE, Watcher
from contournode.storage.tables import Job, TakenFile
from tests.ct_files import as_enhanced, make_images, make_stack, noise_hu, save_images, voxel_centres_mm
from tests.service import peers
from tests.service.rigs import LONG, QUIET, Bench, Rig, is_made_from
from tests.service.sketcher import Sketcher, exported, shifted

IDLE = 300


class Watching(Bench):
    """Nothing is contoured unless a test asks: a job that is queued has been found complete."""

    def __enter__(self):
        super().__enter__()
        self.inbox = self.config.watched_folders[0].folder
        self.inbox.mkdir(exist_ok=True)
        parts = (self.config, self.data, self.job_log, self.intake, self.stopping)
        self.watcher = Watcher(self.config.watched_folders[0], *parts, lambda: self.now)
        return self

    def watch(self, seconds=QUIET):
        for passing in (0, 2, seconds):
            self.now += passing
            assert not all(self.watcher.step() for _ in range(100))
            self.completion.step()

    def count(self, table):
        with self.job_log.read() as session:
            return session.scalar(select(func.count()).select_from(table))


def watching(folder, toml=""):
    return Watching(folder, f'[[watched_folders]]\nfolder = "inbox"\n{toml}')


@pytest.fixture
def node(tmp_path):
    with watching(tmp_path) as node:
        yield node


def test_exports_with_clutter_become_jobs_and_are_left_as_they_were(node):
    flat, disc, bare = (peers.series() for _ in range(3))
    save_images(node.inbox / "Muñoz, A", flat)
    for name, content in {"notes.txt": b"hello", "empty.log": b"", "._1.dcm": b"\0\5\26\7", ".keep": b""}.items():
        (node.inbox / "Muñoz, A" / name).write_bytes(content)
    file_set = FileSet()
    for path in save_images(node.folder / "staging", disc):
        image = dcmread(path)
        image.update({"StudyDate": "20240101", "StudyTime": "1200", "StudyID": "1", "SeriesNumber": 1})
        file_set.add(image)
    file_set.write(node.inbox / "disc")
    for number, image in enumerate(bare):
        del image.file_meta
        image.preamble = None
        dcmwrite(node.inbox / f"IM{number}", image, implicit_vr=True)
    before = {path: path.read_bytes() for path in node.inbox.rglob("*") if path.is_file()}
    node.watch()
    assert [(node.state(each), len(node.spooled(each))) for each in (flat, disc, bare)] == [("queued", 8)] * 3
    assert node.count(Job) == 3 and node.job(flat)["source"] == {"ae_title": "inbox", "host": ""}
    assert before == {path: path.read_bytes() for path in node.inbox.rglob("*") if path.is_file()}


@pytest.mark.filterwarnings("ignore:End of file")
@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless, uid.DeflatedExplicitVRLittleEndian])
def test_a_last_slice_cut_anywhere_holds_its_series_until_it_is_whole(node, syntax):
    images = peers.series()
    last = save_images(node.inbox, images, syntax=syntax)[-1]
    whole = last.read_bytes()
    for length in (0, 100, *range(140, len(whole) - 9, 131), len(whole) - 9):
        last.write_bytes(whole[:length])
        node.watch(LONG)
        assert (node.state(images), len(node.spooled(images))) == ("receiving", 7), length
    last.write_bytes(whole)
    node.watch()
    assert (node.state(images), len(node.spooled(images))) == ("queued", 8)


def test_a_file_that_stalls_within_the_quiet_time_fails_its_job_in_the_end_and_mends_it_when_whole(node, caplog):
    images, other = peers.series(), peers.series()
    save_images(node.inbox / "Doe", images[:-1])
    save_images(node.inbox / "Doe", other)
    node.watch(QUIET - 10)
    last = save_images(node.inbox / "Doe", images[-1:])[0]
    whole = last.read_bytes()
    last.write_bytes(whole[:-100])
    with caplog.at_level(logging.INFO):
        node.watch(IDLE)
    assert (node.state(images), node.state(other)) == ("failed", "queued")
    assert INCOMPLETE_FILE in node.job(images)["reason"]
    assert "watched folder inbox is incomplete" in caplog.text and "Doe" not in caplog.text
    last.write_bytes(whole)
    node.watch()
    assert node.state(images) == "queued"


def test_a_file_that_was_given_its_length_before_its_content_is_taken_again(node):
    images = peers.series()
    last = save_images(node.inbox, images)[-1]
    whole = last.read_bytes()
    last.write_bytes(whole[:-100] + bytes(100))
    node.watch(5)
    last.write_bytes(whole)
    node.watch()
    assert node.state(images) == "queued"
    assert sorted(dcmread(file).PixelData for file in node.spooled(images)) == sorted(i.PixelData for i in images)


@pytest.mark.parametrize("index", [0, 5])
@pytest.mark.slow
def test_a_full_length_copy_that_stalls_fails_the_job_by_its_slice_and_mends_it_when_whole(node, index):
    stack = make_stack(range(0, 36, 3), rows=64, columns=64, spacing_mm=(5, 5))
    is_body = np.hypot(*(voxel_centres_mm(stack)[..., :2] / (150, 100)).transpose(3, 0, 1, 2)) < 1
    images = make_images(stack, np.where(is_body, noise_hu(stack) // 50, -1000).astype(np.int16))
    stalled = save_images(node.inbox, images)[index]
    whole = stalled.read_bytes()
    stalled.write_bytes(whole[: -64 * 64] + bytes(64 * 64))
    node.watch()
    node.finish(0)
    assert node.state(images) == "failed" and f"slice at {3 * index}.0 mm is blank" in node.job(images)["reason"]
    stalled.write_bytes(whole)
    node.watch()
    node.finish(0)
    assert node.state(images) == "done" and is_made_from(node.job(images), images)


@pytest.mark.slow
def test_changed_files_over_some_of_the_old_ones_are_never_contoured_with_the_rest(node):
    images = peers.series()
    save_images(node.inbox, images)
    node.watch()
    changed = list(map(peers.with_other_pixels, images))
    save_images(node.inbox, changed[:5])
    node.watch(LONG)
    assert node.why(images, "count") == ("failed", "lacks_changed", 3)
    save_images(node.inbox, changed[5:])
    node.watch()
    node.finish(0)
    assert is_made_from(node.job(images), changed)


def test_a_scan_whose_only_file_never_comes_whole_is_a_failed_job(node):
    images = [as_enhanced(peers.series())]
    (file,) = save_images(node.inbox, images)
    whole = file.read_bytes()
    file.write_bytes(whole[:-100])
    node.watch(IDLE)
    node.watch(LONG)
    assert node.state(images) == "failed" and INCOMPLETE_FILE in node.job(images)["reason"]
    file.write_bytes(whole)
    node.watch()
    assert node.state(images) == "queued"


@pytest.mark.slow
def test_a_series_is_not_complete_in_the_moment_before_a_slow_correction_is_stored(node, monkeypatch):
    images = peers.series()
    last = save_images(node.inbox, images)[-1]
    whole, store = last.read_bytes(), node.intake.store
    last.write_bytes(whole[:-100] + bytes(100))
    node.watch(2)
    last.write_bytes(whole)
    node.watcher.step()
    node.now += QUIET  # a slow share, or a long settle_seconds

    def store_after_the_other_threads_had_a_turn(*arguments):
        node.finish(0)
        store(*arguments)

    monkeypatch.setattr(node.intake, "store", store_after_the_other_threads_had_a_turn)
    node.watch()
    node.finish(0)
    node.assert_done_with_its_present_images(images)


def test_a_restart_finishes_a_series_in_hand_and_takes_no_file_twice(tmp_path):
    done, in_hand = peers.series(), peers.series()
    with watching(tmp_path) as node:
        files = save_images(node.inbox, done)
        node.watch()
        node.cancel(done)  # were its files taken again, it would start over
        save_images(node.inbox, in_hand)
        node.watch(1)
    with watching(tmp_path) as node:
        node.watch()
        assert (node.state(done), node.state(in_hand), node.count(TakenFile)) == ("cancelled", "queued", 16)
        for file in files:
            file.unlink()
        node.watch()
        assert node.count(TakenFile) == 8


def test_a_share_that_drops_out_holds_the_series(node):
    images = peers.series()
    save_images(node.inbox, images[:5])
    node.watch(1)
    node.inbox.rename(node.folder / "away")
    node.watch(LONG)
    assert node.state(images) == "receiving" and not node.watcher.is_readable
    (node.folder / "away").rename(node.inbox)
    save_images(node.inbox, images[5:])
    node.watch()
    assert (node.state(images), len(node.spooled(images)), node.watcher.is_readable) == ("queued", 8, True)


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_share_that_leaves_its_bare_mount_point_in_mid_copy_holds_the_series(node, comes_back):
    images = peers.series()
    save_images(node.inbox, images[:5])
    node.watch(1)
    save_images(node.inbox, images[5:])
    node.now += 1
    node.watcher.step()
    node.inbox.rename(node.folder / "away")
    node.inbox.mkdir()
    node.watch()
    assert node.state(images) == "receiving"
    if comes_back:
        (node.folder / "away").replace(node.inbox)
        node.watch()
        assert (node.state(images), len(node.spooled(images))) == ("queued", 8)
    else:
        node.watch(IDLE)
        assert node.state(images) == "failed" and INCOMPLETE_FILE in node.job(images)["reason"]


def test_what_follows_the_pixels_is_never_parsed(node):
    images = peers.series()
    with save_images(node.inbox, images)[0].open("ab") as file:
        file.write(bytes.fromhex("faff faff") + b"SQ\0\0" + bytes.fromhex("ffffffff") + bytes(8_000_000))
    node.watch()
    assert (node.state(images), len(node.spooled(images))) == ("queued", 8)


def test_on_a_full_disk_the_files_wait(tmp_path):
    images = peers.series()
    with watching(tmp_path, "[storage]\nmin_free_mb = 1000000000") as node:
        save_images(node.inbox, images)
        node.watch()
        assert node.job(images) is None
    with watching(tmp_path) as node:
        node.watch()
        assert node.state(images) == "queued"


@pytest.mark.slow
def test_a_whole_node_works_from_folder_to_folder_and_what_is_copied_back_starts_nothing(tmp_path):
    toml = """
        [[watched_folders]]
        folder = "in"
        settle_seconds = 0
        [[destinations]]
        folder = "out"
        forward_ct = true
    """
    rig, images = Rig(tmp_path, toml, "quiet_seconds = 0.2"), peers.series()
    with Node(rig.config, partial(Sketcher, tmp_path)) as node:
        save_images(tmp_path / "staging", images)
        (tmp_path / "staging").rename(tmp_path / "in/case")
        job = peers.wait_for(lambda: (job := rig.job(images)) and job["state"] == "done" and job)
        (tmp_path / "out").rename(tmp_path / "in/back")
        shifted(exported(job["rtstruct_file"]), 4).save_as(tmp_path / "in/edited.dcm")

        def examined():
            returned = [each for each in rig.job(images)["returned"] if each["state"] != "waiting"]
            return len(returned) == 2 and returned

        assert sorted(each["state"] for each in peers.wait_for(examined)) == ["measured", "unedited"]
        with node.job_log.read() as session:
            assert session.scalars(select(Job.state)).all() == ["done"]
    assert rig.job(images)["timeline"] == job["timeline"]
