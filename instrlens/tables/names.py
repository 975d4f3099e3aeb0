"""How the names of columns and fields are compared."""

import functools
import re
import unicodedata

# The sign of an index, as in `choices.-1`, is no hyphen.
_IGNORED = re.compile(r"[\s_\ufeff\u200b]|(?<!\.)-|-(?![0-9])")


@functools.lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """A column's name without what varies between people: case, spaces, hyphens and underscores."""
    return _IGNORED.sub("", unicodedata.normalize("NFKC", name).casefold())
