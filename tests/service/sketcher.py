"""A contourer that draws two boxes under a template's names, and a reviewer who edits them."""

import os
import re
from dataclasses import replace
from functools import partial

import numpy as np
from pydicom import dcmread
from pydicom.uid import ExplicitVRLittleEndian, RTStructureSetStorage, generate_uid
from pynetdicom import build_context

from contournode.anatomy.structures import STRUCTURES, Structure
from contournode.formats.dicom.rtstruct_writer import write_rtstruct
from contournode.formats.dicom.series import read_scan
from contournode.geometry.contours import Contour, Roi
from contournode.results import DrawnStructure, Flag, Note, NoteKind, StructureSet
from contournode.service.routing import model_choices
from contournode.service.work.worker import Models
from tests.ct_files import save_images
from tests.service import peers
from tests.service.rigs import Bench
from tests.service.stand_in import StandInContourer

FLAG = Flag("Heart", "volume", "Heart is unusually small.", (3.0, 6.0))
# The heart is 8 x 8 pixels of 1 mm. The cord is 2 x 2, and follows their edges.
BOXES = {"Heart": (1.7, 9.7), "SpinalCord": (11.5, 13.5)}


class Sketcher(StandInContourer):
    def __init__(self, folder, config=None):
        config = config and config.contouring
        self.model_version = (
            "+".join(each.name for each in (config.thoracic_model, *config.extra_models) if each) if config else "usual"
        )
        with (folder / "loads").open("a") as loads:
            print(os.getpid(), self.model_version, file=loads)

    def _draw(self, scan, template, *, only, sex, clinic_rois):
        structures, phase = [], re.match(r"T=(\d+)%", scan.header.get("SeriesDescription", ""))
        for written, drawn in (template.roi_names if template else {name: name for name in only or BOXES}).items():
            low, high = BOXES[drawn]
            box = np.array([(low, low), (low, high), (high, high), (high, low)]) - (
                int(phase[1]) / 25 if phase else 0,
                0,
            )
            contours, label = [Contour(n, box) for n in range(len(scan.hu))], replace(STRUCTURES[drawn], name=written)
            flags = () if structures else (FLAG,)
            structures.append(DrawnStructure(label, contours, scan.stack, flags, drawn_as=drawn))
        notes = tuple(Note(None, NoteKind.SCAN, text) for text in scan.notes)
        return StructureSet(scan.stack, structures, self.model_version, notes)


class SketchingBench(Bench):
    def models(self):
        sketcher = partial(Sketcher, self.folder)
        return Models(sketcher, model_choices(self.config), sketcher)

    def contoured(self, images=None, **options):
        images = images or peers.series()
        self.send(images, **options)
        self.finish()
        return images

    def send_back(self, rtstruct):
        contexts = [build_context(RTStructureSetStorage, rtstruct.file_meta.TransferSyntaxUID)]
        return self.send([rtstruct], calling="TPS", contexts=contexts)


def exported(path, **attributes):
    """Our file as a planning system exports it: a new object, in another encoding."""
    rtstruct = dcmread(path)
    rtstruct.decode()
    rtstruct.update({"SOPInstanceUID": generate_uid(), "SeriesInstanceUID": generate_uid(), **attributes})
    rtstruct.file_meta.MediaStorageSOPInstanceUID = rtstruct.SOPInstanceUID
    rtstruct.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    rtstruct.set_original_encoding(False, True)
    return rtstruct


def shifted(rtstruct, x_mm, *, roi=0, z_mm=0):
    for contour in rtstruct.ROIContourSequence[roi].ContourSequence:
        points_mm = np.reshape(contour.ContourData, (-1, 3)).astype(float) + np.array([x_mm, 0, z_mm])
        contour.ContourData = [f"{value:.2f}" for value in points_mm.ravel()]
    return rtstruct


def physicians_set(folder, images, name="GTV", *, slice_index=1, corner=(3, 3)):
    """A target of 4 x 4 pixels, as a planning system exports it."""
    scan = read_scan(save_images(folder / generate_uid(), images))
    square = np.array([(0, 0), (0, 4), (4, 4), (4, 0)]) + np.array(corner) - 0.5
    target = Roi(Structure(name, name, "", (255, 0, 0), interpreted_type="GTV"), [Contour(slice_index, square)])
    write_rtstruct(folder / "gtv.dcm", scan, [target], model_version="")
    rtstruct = exported(folder / "gtv.dcm", Manufacturer="TPS", StructureSetDescription="")
    del rtstruct.StructureSetROISequence[0].ROIGenerationDescription
    return rtstruct
