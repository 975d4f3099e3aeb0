"""The one reader of data files: CSV, TSV, JSON, JSON Lines, Parquet and .xlsx, and the chats in them.

A fault names its file and line.
"""

from instrlens.tables.cell_lists import number_items, quoted_items, resembles_list
from instrlens.tables.chats import ChatColumns, read_chats
from instrlens.tables.columns import Columns
from instrlens.tables.files import (
    SAVE_AS_UTF8,
    Location,
    as_path,
    decode,
    headerless,
    line_rows,
    lines,
    read,
    read_text,
    read_toml,
)
from instrlens.tables.limits import check_characters, check_depth
from instrlens.tables.memory import frame_rows, huggingface_rows, note_numbers
from instrlens.tables.messages import as_messages
from instrlens.tables.names import plain
from instrlens.tables.records import Record, as_text, collect, convert, without_repeats
