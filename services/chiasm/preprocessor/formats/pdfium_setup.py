"""Starts PDFium with our font, and hears of the features that it cannot show."""

import ctypes
from pathlib import Path

import pypdfium2 as pdfium
from noto_cjk_sans_otc import FONT_PATH
from pypdfium2 import raw

# For Chinese, Japanese and Korean text whose font a PDF does not embed, which would be blank.
FONT = Path(str(FONT_PATH))
# Naming any folder replaces PDFium's own list.
FONT_FOLDERS = [FONT.parent, Path("/usr/share/fonts"), Path("/usr/local/share/fonts")]

unsupported: set[int] = set()  # what PDFium has reported, as its FPDF_UNSP codes


def _restart() -> None:
    """pypdfium2 starts the library as it is imported, with no way to add a font."""
    folders = (ctypes.c_char_p * (len(FONT_FOLDERS) + 1))(*map(bytes, FONT_FOLDERS))
    config = raw.FPDF_LIBRARY_CONFIG(version=2)
    config.m_pUserFontPaths = ctypes.cast(folders, type(config.m_pUserFontPaths))
    raw.FPDF_DestroyLibrary()
    raw.FPDF_InitLibraryWithConfig(config)
    handler = pdfium.PdfUnspHandler()
    handler.handlers["chiasm"] = unsupported.add
    handler.setup(add_default=False)


_restart()
