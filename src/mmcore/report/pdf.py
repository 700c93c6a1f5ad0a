"""PDF layout with ReportLab."""

import base64
import io
import unicodedata
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import count, groupby, zip_longest
from pathlib import Path
from xml.sax.saxutils import escape

import matplotlib
from PIL import Image
from reportlab import platypus, rl_config
from reportlab.lib.colors import HexColor
from reportlab.lib.enums import TA_RIGHT
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.lib.units import inch
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.pdfgen.canvas import Canvas

from mmcore.report.blocks import Heading, Plot, Report, Table, escape_control_characters
from mmcore.report.figures import (
    COLORS,
    FIGURE_WIDTH,
    GRID_COLOR,
    MUTED_COLOR,
    TEXT_COLOR,
    TEXT_PIXELS_PER_POINT,
    render_text,
)

rl_config.useA85 = 0  # Encoding the figures as ASCII takes longer than drawing them.

_FONT_DIRECTORY = Path(matplotlib.get_data_path(), "fonts", "ttf")
_REGULAR_FONT, _BOLD_FONT = (
    TTFont(name, _FONT_DIRECTORY / f"{name}.ttf") for name in ("DejaVuSans", "DejaVuSans-Bold")
)
pdfmetrics.registerFont(_REGULAR_FONT)
pdfmetrics.registerFont(_BOLD_FONT)
# Fonts that PDF viewers supply, by an encoding that has the same characters.
_EAST_ASIAN_FONTS = {"gbk": "STSong-Light", "euc-kr": "HYSMyeongJo-Medium"}

_MARGIN = (A4[0] - FIGURE_WIDTH * inch) / 2
_PADDING = 6
_MAX_COLUMN_SCALE = 2.2
_MAX_UNSPLIT_ROWS = 16
_BODY_STYLE = ParagraphStyle(
    "body",
    fontName=_REGULAR_FONT.fontName,
    fontSize=9,
    leading=13.5,
    spaceAfter=7,
    textColor=HexColor(TEXT_COLOR),
)
_TITLE_STYLE = ParagraphStyle(
    "title", _BODY_STYLE, fontName=_BOLD_FONT.fontName, fontSize=19, leading=23
)
_SUBTITLE_STYLE = ParagraphStyle(
    "subtitle", _BODY_STYLE, textColor=HexColor(MUTED_COLOR), spaceAfter=10
)
_HEADING_STYLE = ParagraphStyle(
    "heading", _TITLE_STYLE, fontSize=12, leading=15, spaceBefore=12, textColor=HexColor(COLORS[0])
)
_CAPTION_STYLE = ParagraphStyle("caption", _SUBTITLE_STYLE, fontSize=8, leading=11, spaceAfter=4)
_CELL_STYLE = ParagraphStyle("cell", _BODY_STYLE, fontSize=8, leading=10)
_HEADER_STYLE = ParagraphStyle("header", _CELL_STYLE, fontName=_BOLD_FONT.fontName)


def render_pdf(report: Report, plot_images: Mapping[str, bytes]) -> bytes:
    """Lay out a report on A4 pages, given the PNG file of each plot by its name."""

    def draw_footer(canvas: Canvas, _: platypus.BaseDocTemplate) -> None:
        canvas.setFont(_REGULAR_FONT.fontName, 7)
        canvas.setFillColor(MUTED_COLOR)
        canvas.drawString(_MARGIN, _MARGIN / 2, f"mmcore \N{MIDDLE DOT} {report.title}")
        canvas.drawRightString(A4[0] - _MARGIN, _MARGIN / 2, str(canvas.getPageNumber()))

    buffer = io.BytesIO()
    document = platypus.SimpleDocTemplate(
        buffer,
        pagesize=A4,
        title=report.title,
        author="mmcore",
        leftMargin=_MARGIN - _PADDING,
        rightMargin=_MARGIN - _PADDING,
        topMargin=0.55 * inch,
        bottomMargin=0.55 * inch,
    )
    document.build(
        list(_generate_flowables(report, plot_images)),
        onFirstPage=draw_footer,
        onLaterPages=draw_footer,
    )
    return buffer.getvalue()


def _generate_flowables(
    report: Report, plot_images: Mapping[str, bytes]
) -> Iterator[platypus.Flowable]:
    yield _create_paragraph(report.title, _TITLE_STYLE)
    yield _create_paragraph(report.subtitle, _SUBTITLE_STYLE)
    figure_numbers, table_numbers = count(1), count(1)
    group: list[platypus.Flowable] = []  # kept on one page
    for block, next_block in zip_longest(report.blocks, report.blocks[1:]):
        match block:
            case Heading():
                group.append(_create_paragraph(block.text, _HEADING_STYLE))
                continue
            case Table(max_rows=0):
                continue
            case Table():
                caption = _create_paragraph(
                    f"Table {next(table_numbers)}. {block.caption}", _CAPTION_STYLE
                )
                group += [
                    platypus.Spacer(0, 4),
                    caption,
                    _create_table(block),
                    platypus.Spacer(0, 10),
                ]
                if len(block.rows[: block.max_rows]) > _MAX_UNSPLIT_ROWS:
                    yield from [platypus.CondPageBreak(2 * inch), *group]
                    group = []
                    continue
            case Plot():
                png = io.BytesIO(plot_images[block.name])
                image = platypus.Image(png, FIGURE_WIDTH * inch, block.height * inch)
                caption = _create_paragraph(
                    f"Figure {next(figure_numbers)}. {block.caption}", _CAPTION_STYLE
                )
                group += [image, platypus.Spacer(0, 4), caption, platypus.Spacer(0, 6)]
            case str():
                group.append(_create_paragraph(block, _BODY_STYLE))
                # Keep a heading and its first paragraph with the plot that follows them.
                if len(group) == 2 and isinstance(next_block, Plot):
                    continue
        yield platypus.KeepTogether(group)
        group = []


def _create_table(table: Table) -> platypus.Table:
    rows = [list(table.columns), *table.format_rows()]
    bold_rows = {0} if table.highlighted_row is None else {0, table.highlighted_row + 1}
    cells = [
        [
            _create_paragraph(
                text, _get_cell_style(bold=index in bold_rows, numeric=bool(format_spec))
            )
            for text, format_spec in zip(row, table.columns.values(), strict=True)
        ]
        for index, row in enumerate(rows)
    ]
    content_widths = [
        min(max(_BOLD_FONT.stringWidth(text, _CELL_STYLE.fontSize) for text in column), 2.6 * inch)
        + 2 * _PADDING
        for column in zip(*rows, strict=True)
    ]
    scale = min(FIGURE_WIDTH * inch / sum(content_widths), _MAX_COLUMN_SCALE)
    return platypus.Table(
        cells,
        colWidths=[width * scale for width in content_widths],
        hAlign="LEFT",
        repeatRows=1,
        style=[
            ("VALIGN", (0, 0), (-1, -1), "MIDDLE"),
            ("TOPPADDING", (0, 0), (-1, -1), 2),
            ("BOTTOMPADDING", (0, 0), (-1, -1), 2.5),
            ("LEFTPADDING", (0, 0), (-1, -1), _PADDING / 2),
            ("RIGHTPADDING", (0, 0), (-1, -1), _PADDING / 2),
            ("LINEBELOW", (0, 1), (-1, -1), 0.4, GRID_COLOR),
            ("LINEBELOW", (0, 0), (-1, 0), 0.8, MUTED_COLOR),
            *(("BACKGROUND", (0, row), (-1, row), "#E5F1F8") for row in bold_rows - {0}),
        ],
    )


@cache
def _get_cell_style(*, bold: bool, numeric: bool) -> ParagraphStyle:
    style = _HEADER_STYLE if bold else _CELL_STYLE
    return ParagraphStyle("number", style, alignment=TA_RIGHT) if numeric else style


def _create_paragraph(text: str, style: ParagraphStyle) -> platypus.Paragraph:
    """Typeset plain text, with a fallback for the words that the main font doesn't support."""
    markup = []
    for is_supported, words in groupby(
        escape_control_characters(text).split(" "), key=_is_supported_by_main_font
    ):
        run = " ".join(words)
        markup.append(escape(run) if is_supported else _create_fallback_markup(run, style.fontSize))
    return platypus.Paragraph(" ".join(markup), style)


def _is_supported_by_main_font(text: str) -> bool:
    """Return whether `text` is left-to-right and the main font has all its glyphs."""
    return all(
        ord(char) in _REGULAR_FONT.face.charToGlyph
        and unicodedata.bidirectional(char) not in ("R", "AL")
        for char in text
    )


def _create_fallback_markup(text: str, font_size: float) -> str:
    """Return markup that shows `text` in a CID font or, failing that, as an inline image."""
    for encoding, font in _EAST_ASIAN_FONTS.items():
        if text.encode(encoding, errors="ignore").decode(encoding) == text:
            pdfmetrics.registerFont(UnicodeCIDFont(font))
            return f'<font name="{font}">{escape(text)}</font>'
    # ReportLab has no text shaping or bidirectional layout, so Matplotlib renders such scripts.
    png = render_text(text, font_size)
    width, height = (pixels / TEXT_PIXELS_PER_POINT for pixels in Image.open(io.BytesIO(png)).size)
    data_url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img src="{data_url}" width="{width}" height="{height}" valign="middle"/>'
