"""PDFs, written by ReportLab."""

from io import BytesIO

from reportlab.pdfgen.canvas import Canvas

from tests.support.photos import data_url


def pdf(*pages, size=(612, 792), **options):
    """A page is a heading, or a function that draws on the canvas."""
    buffer = BytesIO()
    canvas = Canvas(buffer, pagesize=size, **options)
    for page in pages:
        if isinstance(page, str):
            canvas.setFont("Helvetica", 36)
            canvas.drawString(50, size[1] - 100, page)
        else:
            page(canvas)
        canvas.showPage()
    canvas.save()
    return buffer.getvalue()


def file_part(file, **more):
    data = data_url(file, "application/pdf")
    return {"type": "file", "file": {"filename": "report.pdf", "file_data": data, **more}}
