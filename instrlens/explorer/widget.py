"""The widget: it takes the page's choices, has them worked on in a thread, and sends back the results."""

import os
import threading
import uuid
import warnings
from concurrent import futures
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from IPython.core.getipython import get_ipython
from IPython.display import HTML, display, update_display

from instrlens.engine import adapter_of, bind, stop_if_cancelled, until
from instrlens.errors import InstrlensError
from instrlens.explorer.code import code_for
from instrlens.explorer.scene import Choices, Scene
from instrlens.explorer.still import still_view
from instrlens.explorer.work import Work
from instrlens.prompts import INSTRUCTION, Encoded, MissingSpanError, SpanMask, instruction_places
from instrlens.steering import Decoding, InstABoost, Method, load_method, steered_heads

DEFAULT_BIAS = 2.0
NO_MARKS = "Mark some tokens to steer toward."
PARTS = ("status", "replies", "heads", "patches", "top", "layers")


def _synced() -> Any:
    return traitlets.Any(None, allow_none=True).tag(sync=True)


class Explorer(anywidget.AnyWidget):
    """What `explore` returns. Its attributes follow the controls.

    Examples:
        >>> view = il.explore(model, prompt)
        >>> il.generate(model, view.prompt, steer=view.method)
    """

    _esm = (Path(__file__).parent / "widget.js").read_text(encoding="utf-8")
    _css = (Path(__file__).parent / "widget.css").read_text(encoding="utf-8")
    # The page writes `_choices`, and reads the rest.
    _setup, _choices, _status, _replies, _heads, _patches, _top, _layers, _still_html = (
        _synced() for _ in range(9)
    )

    def __init__(self, scene: Scene, steer: Method | str | os.PathLike[str] | None) -> None:
        self._cancel = threading.Event()
        self._is_paused = False
        self._shell: Any = get_ipython()
        self._scene = scene
        self._chosen = _first_choices(scene, steer)
        self._method: Method | None = None
        self._name = f"instrlens-still-{uuid.uuid4().hex}"
        self._is_displayed = False
        self._displaying = threading.Lock()
        self._work = Work(scene, self._show, scene.prompt)
        self._thread = futures.ThreadPoolExecutor(max_workers=1)
        self._job: futures.Future[None]
        lens = scene.lens
        pieces = scene.prompt.pieces
        setup = {
            "tokens": pieces,
            # The tokens that go on with the character before them.
            "joined": [at for at, text in enumerate(scene.prompt.str_tokens) if text and not pieces[at]],
            "layers": lens.n_layers,
            "attention_layers": lens.attention_layers,
            "heads": lens.n_heads,
        }
        setup |= {"has_pair": scene.pair is not None, "has_rule": scene.rule is not None, "still": self._name}
        super().__init__(_setup=setup, _choices=asdict(self._chosen))
        self._start(self._chosen, is_new_method=True)
        self.observe(self._on_choices, "_choices")
        if self._shell is not None:
            self._shell.events.register("pre_run_cell", self._pause)
            self._shell.events.register("post_run_cell", self._resume)

    @property
    def span(self) -> SpanMask:
        """The marked tokens. It is empty if there are none."""
        return SpanMask.from_indices(self._chosen.marked, len(self._scene.prompt.tokens))

    @property
    def prompt(self) -> Encoded:
        """The prompt, with the marked tokens as its span "instruction"."""
        return self._chosen.prompt(self._scene)

    @property
    def method(self) -> Method | None:
        """The method of the steered reply. None if no token is marked for a boost, or a file can't be used."""
        return self._method

    @property
    def code(self) -> str:
        """Python that gives the same replies. In a notebook, an argument that has no name there is given one."""
        namespace = getattr(self._shell, "user_ns", None)
        return code_for(self._scene, self._chosen, namespace, is_steered=self._method is not None)

    def wait(self) -> None:
        """Return once the widget has finished its work, as before a notebook is saved by a script.

        Examples:
            >>> view.wait()
        """
        self._resume()
        self._job.result()

    def close(self) -> None:
        """Cancel the widget's work, and take it off the page.

        Examples:
            >>> view.close()
        """
        self._cancel.set()
        shell = self._shell
        self._shell = None
        self._is_paused = False
        if shell is not None:
            shell.events.unregister("pre_run_cell", self._pause)
            shell.events.unregister("post_run_cell", self._resume)
        super().close()

    def _pause(self, _info: object = None) -> None:
        """Leave the model to the cell that is about to run. Its hooks would act on our passes too."""
        if not self._job.done():
            self._is_paused = True
            self._cancel.set()
            futures.wait([self._job])

    def _resume(self, _result: object = None) -> None:
        # The cell may have given a name to something else.
        if self._is_paused or self.code != self._shown_code:
            self._start(self._chosen, is_new_method=False)

    def _on_choices(self, change: Any) -> None:
        old = self._chosen
        new = Choices(**change["new"])
        if new == old:
            return
        if new.loads != old.loads and (refusal := self._refusal(new)):
            # The method in use stays, and so does its reply.
            kept = replace(old, revision=new.revision, loads=new.loads)
            self._start(kept, is_new_method=False, refusal=refusal)
            self._choices = asdict(self._chosen)
            return
        is_new_method = replace(old, cell=new.cell, layer=new.layer, revision=new.revision) != new
        self._start(new, is_new_method=is_new_method)

    def _refusal(self, choices: Choices) -> str:
        """Why the file that was just asked for can't be used. One that only lacks marked tokens can."""
        _, error, _ = self._checked_method(choices)
        return "" if error == NO_MARKS else error

    def _start(self, choices: Choices, *, is_new_method: bool, refusal: str = "") -> None:
        """Cancel the work in hand, and queue that for new choices."""
        self._cancel.set()
        self._chosen = choices
        self._cancel = threading.Event()
        self._is_paused = False
        if is_new_method:
            self._method, self._error, self._warnings = self._checked_method(choices)
        self._shown_code = self.code
        status = {"revision": choices.revision, "code": self._shown_code, "warnings": self._warnings}
        status |= {"method": repr(self._method) if self._method else "", "error": refusal or self._error}
        self._job = self._thread.submit(
            self._run, self._cancel, status, self.prompt, self._method, choices.cell
        )

    def _checked_method(self, choices: Choices) -> tuple[Method | None, str, list[str]]:
        """The chosen method, or else why it can't be used, and what trying it warned of."""
        lens = self._scene.lens
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                method = self._scene.steer if choices.uses_given else None
                if choices.file:
                    method = load_method(choices.file)
                elif method is None and choices.marked:
                    method = choices.boost(lens)
                bind(Decoding.of(method), adapter_of(lens), [choices.prompt(self._scene).spans])
            except MissingSpanError as error:
                return None, str(error) if choices.marked else NO_MARKS, []
            except Exception as error:
                return None, _message(error), []
        return method, "", list(dict.fromkeys(str(one.message) for one in caught))

    def _run(
        self,
        cancel: threading.Event,
        status: dict[str, Any],
        prompt: Encoded,
        method: Method | None,
        cell: list[int] | None,
    ) -> None:
        with until(cancel):
            stop_if_cancelled()
            self._status = status | {"is_done": False}
            try:
                self._work.update(prompt, method, cell)
            except Exception as error:  # No cell is running that could show it.
                status = status | {"error": _message(error)}
            status = status | {"is_done": True, "warnings": [*status["warnings"], *self._work.warnings]}
            with self._displaying, self.hold_sync():
                self._status = status
                self._draw_still()
                if self._is_displayed:
                    update_display(HTML(self._still_html), display_id=self._name)

    def _show(self, part: str, contents: Any) -> None:
        setattr(self, f"_{part}", contents)

    def _draw_still(self) -> None:
        """The page puts this into the notebook too, since after a reload the kernel can't reach the cell's outputs."""
        parts = {part: getattr(self, f"_{part}") for part in PARTS}
        parts["status"] = parts["status"] or {"code": self.code, "method": "", "error": "", "warnings": []}
        self._still_html = still_view(self._name, self._scene, self._chosen, parts)

    def _ipython_display_(self) -> None:
        """The live widget, then the still view. Whichever can be shown hides the other."""
        data, metadata = self._repr_mimebundle_() or ({}, {})
        display(data | {"text/plain": ""}, metadata=metadata, raw=True)
        with self._displaying:  # Or work that ends just now might leave the still view out of date.
            self._draw_still()
            display(HTML(self._still_html), display_id=self._name)
            self._is_displayed = True

    def __repr__(self) -> str:
        return f"Explorer({len(self._chosen.marked)} tokens marked, {self._method!r})"


def _first_choices(scene: Scene, steer: Method | str | os.PathLike[str] | None) -> Choices:
    marked = instruction_places(scene.prompt)
    if isinstance(steer, str | os.PathLike):
        return Choices(marked, DEFAULT_BIAS, [], file=os.fspath(steer))
    if type(steer) is InstABoost and steer.span == INSTRUCTION:
        heads = steered_heads(steer, adapter_of(scene.lens))
        is_all = len(heads) == len(scene.lens.attention_layers) * scene.lens.n_heads
        return Choices(marked, float(steer.bias), [] if is_all else [list(head) for head in heads])
    return Choices(marked, DEFAULT_BIAS, [], uses_given=steer is not None)


def _message(error: Exception) -> str:
    return str(error) if isinstance(error, InstrlensError) else f"{type(error).__name__}: {error}"
