"""The chart report as a PDF, set by Typst. The report goes in as data, so no name is ever read as markup."""

import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

_TEMPLATE = Path(__file__).with_name("templates") / "report.typ"
_SAMPLE = b'#text(font: "FiraGO", sys.inputs.letter)'
_NO_FONT = (
    "This machine has no font for some characters, so their Unicode numbers stand in square brackets. "
    "The HTML report has the characters. To print them, install a font for their script, such as Noto Sans CJK."
)


def typeset(report: dict[str, Any], plot_svg: str) -> bytes:
    """FiraGO has all of DICOM's scripts but Chinese, Japanese and Korean, which take the machine's own fonts.

    It is a PDF/A, which is for archives and allows no blank in the place of a character that no font has.
    """
    import pymupdf_fonts
    import typst

    with TemporaryDirectory(prefix="contournode-fonts-") as folder:
        for font in ("figo", "figbo"):
            Path(folder, f"{font}.ttf").write_bytes(pymupdf_fonts.myfont(font))
        fonts = typst.Fonts(font_paths=[folder])

        def compiled(source: bytes, inputs: Mapping[str, str]) -> bytes:
            return bytes(typst.compile(source, font_paths=fonts, sys_inputs=dict(inputs), pdf_standards="a-2b"))

        def has_font(letter: str) -> bool:
            try:
                return bool(compiled(_SAMPLE, {"letter": letter}))
            except typst.TypstError:
                return False

        def as_json(*font_cautions: str) -> str:
            return json.dumps(report | {"font_cautions": font_cautions}, ensure_ascii=False)

        try:
            return compiled(_TEMPLATE.read_bytes(), {"report": as_json(), "plot": plot_svg})
        except typst.TypstError:
            text = as_json(_NO_FONT)
        numbers = {ord(each): f"[U+{ord(each):04X}]" for each in set(text) if each > "~" and not has_font(each)}
        return compiled(_TEMPLATE.read_bytes(), {"report": text.translate(numbers), "plot": plot_svg})
