"""Jobs that share a Series Instance UID: a corrected patient, a series that mixes two, or a clash of UIDs."""

from dataclasses import dataclass

from contournode.formats.dicom.completeness import position_mm
from contournode.service.receive.intake import Intake
from contournode.storage.data_folder import DataFolder
from contournode.storage.spool import Fingerprint, SeriesFolder
from contournode.storage.tables import Job


@dataclass(frozen=True)
class SameScan:
    """Another patient's job that holds images of this job's scan."""

    job_id: int
    only_there: int  # images
    only_here: int


def same_scan(job: Job, other: Job, data: DataFolder, intake: Intake) -> SameScan | None:
    """None for a scan of its own. One whose images were deleted may have been the same, so it counts as such."""
    ours, theirs = (
        {Fingerprint.of_file(file.name).instance: file for file in SeriesFolder(data, each).images()}
        for each in (job, other)
    )
    if not theirs or not ours:
        return SameScan(other.id, 0, len(ours)) if other.results and not other.images_kept else None
    if shared := sorted(ours.keys() & theirs.keys(), key=lambda instance: ours[instance].stat().st_size):
        # Slices of air may be alike in any two scans, so it takes most of several.
        pairs = [(ours[instance], theirs[instance]) for instance in shared[-5:]]
        alike = [
            intake.comparer.are_same(Fingerprint.of_file(one.name), Fingerprint.of_file(two.name), (one, two))
            for one, two in pairs
        ]
        is_same = 2 * sum(alike) > len(alike)
    else:
        here, there = (
            {
                round(position_mm(frame.origin_mm, frame.orientation), 1)
                for summary in intake.summaries(each, list(files.values()))
                for frame in summary.frames
            }
            for each, files in ((job, ours), (other, theirs))
        )
        is_one_frame = (job.study_uid, job.frame_of_reference_uid) == (other.study_uid, other.frame_of_reference_uid)
        is_same = is_one_frame and here.isdisjoint(there)
    return SameScan(other.id, len(theirs.keys() - ours.keys()), len(ours.keys() - theirs.keys())) if is_same else None
