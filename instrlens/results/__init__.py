"""What every result shares: provenance, versioned JSON, a notebook display, intervals and figure style."""

from instrlens.results.base import Result, from_saved, model_notes, to_saved
from instrlens.results.display import (
    Html,
    as_text,
    counted,
    folded,
    preformatted,
    preview,
    shortened,
    text_table,
    tinted,
    visible,
)
from instrlens.results.files import (
    JUNIT,
    PAGE,
    cache_folder,
    check_writable,
    format_of,
    read_json,
    write_atomic,
)
from instrlens.results.images import ImageFormat, check_images, save_figure, write_images
from instrlens.results.layer_kinds import LayerKind, attending, mark_kinds, stateful
from instrlens.results.maps import add_rings, attention_figure, map_figure, token_labels
from instrlens.results.page import figure_html, page_head
from instrlens.results.progress import in_notebook, progress_bar, show, stage
from instrlens.results.provenance import Provenance, library_versions
from instrlens.results.store import Store, digest
from instrlens.results.style import (
    INTERVAL,
    MARK,
    add_band_line,
    add_title,
    colour,
    hover_text,
    named,
    plain,
    short_name,
    styled,
    wrapped,
)
from instrlens.results.typeset import save_csv, to_latex, to_markdown
