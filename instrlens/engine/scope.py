"""Edits around the user's own passes, within a `with` block."""

from contextlib import AbstractContextManager

from instrlens.engine.edits import Edits
from instrlens.engine.hooks import Passes, Seen, check_hookable, following
from instrlens.errors import InputError
from instrlens.models import Adapter, Block, follow_calls


class Scope(Block):
    """A block that runs a table of edits.

    Attributes:
        key: Its name in the caches that it fills. They go on only under a scope of that name, unless it is empty.
    """

    def __init__(self, model: Adapter, edits: Edits, key: str = "") -> None:
        super().__init__(model)
        check_hookable(model, edits)
        self.key = key
        self._edits = edits
        self._seen = Seen()

    def _hooked(self) -> AbstractContextManager[None]:
        return following(self.model, Passes(self.model, self._edits, None, self._seen, self.key), self)

    def _check_ended(self, reached: int) -> None:
        """Check the length of the longest pass, now that no thread or task is inside."""
        needed = max((spans.lengths[0] for spans in self._edits.spans), default=0)
        if 0 < reached < needed:
            raise InputError(
                f"The span is over {needed} tokens, but the model was run on {reached}. "
                "Run it on the tokens of the prompt that the span came from."
            )

    def __enter__(self) -> None:
        super().__enter__()
        follow_calls(self.network)

    def __exit__(self, error_type: object = None, *_: object) -> None:
        super().__exit__()
        follow_calls(self.network)
        if not self.is_open():
            reached = self._seen.reached
            self._seen.reached = 0
            if error_type is None:
                self._check_ended(reached)
