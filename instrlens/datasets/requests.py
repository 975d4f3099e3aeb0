"""The requests that a rule is tried on, from a file."""

from instrlens import tables
from instrlens.datasets.rules import Request, as_request
from instrlens.errors import InputError

_NAMES = ("request", "prompt", "question", "messages")


def read_requests(
    path: tables.Location, *, column: str | None = None, encoding: str | None = None
) -> list[Request]:
    """Read the requests for `from_rule`. Only blank lines are skipped.

    Args:
        path: A .txt file with a request on each line, a table of requests, or any file that `il.read_chats` takes.
        column: The table's column of requests. By default it is the one that is named `request`, `prompt`,
            `question` or `messages`.
        encoding: The file's encoding, such as "cp1252". UTF-8, and UTF-16 with its byte-order mark, need none.

    Returns:
        Each request, in order: a text without the space around it, a list of messages, or an `il.Chat` if it has
        tools. The messages include the row's system prompt, history and reply.

    Raises:
        InputError: The file can't be read, has no such column or several, or has bad rows, which the message names.

    Examples:
        >>> il.datasets.from_rule("Always answer in French.", il.datasets.read_requests("requests.txt"))
    """
    file = tables.as_path(path)
    if column is not None and not (isinstance(column, str) and tables.plain(column)):
        raise InputError(f"column must be the name of a column, not {column!r:.60}.")
    wanted = tables.ChatColumns(renamed=None if column is None else {"request": column}, text_names=_NAMES)
    wanted.how_to_name = (
        "column= (in a command, --column request=...). A file with no header, and a request on each line, needs a "
        "name that ends in .txt"
    )

    def request(record: tables.Record) -> Request:
        if wanted.is_bare(record):
            return record.cell("request").strip()
        chat = wanted.chat(record)
        as_request(chat)  # What `from_rule` would refuse is refused here, where its line is known.
        return chat if chat.tools else chat.messages

    if column is None and file.suffix.lower() == ".txt":
        lines = tables.collect(file, tables.line_rows(file, "request", encoding=encoding))
        # A spreadsheet saves a tab-separated table as .txt too, and its header is no request.
        header = lines[0].get("request").split("\t") if lines else []
        if set(_NAMES).isdisjoint(map(tables.plain, header)):
            return tables.convert(file, lines, request)
    return tables.convert(file, tables.read(file, wanted, encoding=encoding), request)
