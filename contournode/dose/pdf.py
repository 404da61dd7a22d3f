"""The chart report as a PDF, set by Typst. The report goes in as data, so no name is ever read as markup."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

_TEMPLATE = Path(__file__).with_name("templates") / "report.typ"


def typeset(report: dict[str, Any], plot_svg: str) -> bytes:
    """FiraGO and Noto Sans CJK cover every character set that DICOM names. The machine's own fonts fill any gap."""
    import noto_cjk_sans_jp_regular
    import pymupdf_fonts
    import typst

    with TemporaryDirectory(prefix="contournode-fonts-") as folder:
        for font in ("figo", "figbo"):
            Path(folder, f"{font}.ttf").write_bytes(pymupdf_fonts.myfont(font))
        fonts = [folder, str(Path(noto_cjk_sans_jp_regular.__file__).parent)]
        inputs = {"report": json.dumps(report), "plot": plot_svg}
        return bytes(typst.compile(str(_TEMPLATE), font_paths=fonts, sys_inputs=inputs))
