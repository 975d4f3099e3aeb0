"""The plugin where requests come in: find each one's span, refuse a bad one, and say which table was applied."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.renderers.chat_utils.chat_template import has_request_chat_template
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.output_processor import RequestState

from instrlens.errors import InputError
from instrlens.serving.tables import (
    ARGUMENT,
    Steered,
    Table,
    asked_table,
    cache_salt,
    check_messages,
    steered_by,
)
from instrlens.serving.worker import STEERED
from instrlens.serving.wrapping import around

HEADER = b"x-instrlens-table"
_APPLIED: ContextVar[set[str]] = ContextVar("applied")  # The tables of the HTTP request at hand.


def install(tables: Mapping[str, Table]) -> None:
    """Wrap vLLM's input and output processors and, in a server, its web application."""

    def asked(params: Any, processor: Any, ids: Any) -> Steered | None:
        arguments = getattr(params, "extra_args", None)
        with _as_bad_request():
            if asked_table(tables, arguments) is None:
                return None
            template = processor.renderer.resolve_chat_template()
            return steered_by(tables, arguments, processor.tokenizer, ids, template)

    @around(InputProcessor, "process_inputs")
    def process_inputs(process: Callable[..., Any], processor: Any, *args: Any, **kwargs: Any) -> Any:
        request = process(processor, *args, **kwargs)
        is_whole = request.prompt_embeds is None and not request.resumable
        steered = asked(request.params, processor, request.prompt_token_ids if is_whole else None)
        request.cache_salt = cache_salt(tables, steered, request.cache_salt)
        if steered is not None:
            request.params.extra_args = {**request.params.extra_args, STEERED: list(steered)}
        return request

    def announce(engine: Any, prompt: Any, params: Any) -> None:
        """A stream sends its status and headers before it runs, so its request is checked beforehand."""
        if isinstance(prompt, dict) and prompt.get("type") == "token":
            steered = asked(params, engine.input_processor, prompt["prompt_token_ids"])
            if steered is not None:
                _APPLIED.get(set()).add(steered.name)

    @around(AsyncLLM, "generate")
    def generate(start: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(start).bind(engine, *args, **kwargs).arguments
        announce(engine, given["prompt"], given["sampling_params"])
        return start(engine, *args, **kwargs)

    @around(AsyncLLM, "__init__")
    def start_server(make: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        _wrap_routes(tables, announce)
        make(*args, **kwargs)

    around(RequestState, "from_new_request")(_remember_table)
    around(RequestState, "_new_request_output")(_name_table)


@contextmanager
def _as_bad_request() -> Iterator[None]:
    """Turn our refusal into vLLM's, which becomes a 400."""
    try:
        yield
    except InputError as error:
        raise VLLMValidationError(str(error)) from error


def _remember_table(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    request = inspect.signature(make).bind(*args, **kwargs).arguments["request"]
    state = make(*args, **kwargs)
    state.instrlens_table = (getattr(request.params, "extra_args", None) or {}).get(ARGUMENT)
    return state


def _name_table(make: Callable[..., Any], state: Any, *args: Any, **kwargs: Any) -> Any:
    output = make(state, *args, **kwargs)
    output.instrlens_table = state.instrlens_table
    return output


def _wrap_routes(tables: Mapping[str, Table], announce: Callable[[Any, Any, Any], None]) -> None:
    """Only a server needs these modules, which are still being imported when it loads its plugins."""
    from vllm.entrypoints.launchers import app
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
    from vllm.renderers.online_renderer import OnlineRenderer

    around(app, "init_entrypoints_middleware")(_add_header)
    for request in (ChatCompletionRequest, CompletionRequest):
        around(request, "to_beam_search_params")(_refuse_beams)
    for request in (ChatCompletionRequest, CompletionRequest, ResponsesRequest):
        around(request, "build_tok_params")(_refuse_truncation)

    @around(OnlineRenderer, "preprocess_chat")
    async def render(
        start: Callable[..., Any], renderer: Any, request: Any, *args: Any, **kwargs: Any
    ) -> Any:
        arguments = getattr(request, "vllm_xargs", None) or {}
        if ARGUMENT in arguments:
            _refuse_own_template(request)
        messages, prompts = await start(renderer, request, *args, **kwargs)
        with _as_bad_request():
            check_messages(tables, arguments, messages)
        return messages, prompts

    @around(OpenAIServingResponses, "_generate_with_builtin_tools")
    def respond(start: Callable[..., Any], route: Any, **given: Any) -> Any:
        announce(route.engine_client, given["engine_input"], given["sampling_params"])
        return start(route, **given)


def _refuse_beams(convert: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
    if ARGUMENT in (request.vllm_xargs or {}):
        raise VLLMValidationError("vLLM's beam search would drop the table. Leave out use_beam_search.")
    return convert(request, *args, **kwargs)


def _refuse_truncation(convert: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
    params = convert(request, *args, **kwargs)
    if ARGUMENT in (request.vllm_xargs or {}) and params.truncate_prompt_tokens is not None:
        raise VLLMValidationError(
            "Truncation could cut the table's instruction off. Leave out truncate_prompt_tokens and truncation, and "
            "shorten the history yourself."
        )
    return params


def _refuse_own_template(request: Any) -> None:
    if has_request_chat_template(getattr(request, "chat_template", None), request.chat_template_kwargs):
        raise VLLMValidationError(
            "A table finds its instruction by the server's chat template. Leave out the request's chat_template."
        )


def _add_header(add_others: Callable[..., None], options: Any, app: Any, *args: Any) -> None:
    add_others(options, app, *args)
    app.add_middleware(_NamingTables)


class _NamingTables:
    """Middleware that names the table of a response in a header."""

    def __init__(self, app: Callable[..., Any]) -> None:
        self.app = app

    async def __call__(self, scope: Any, receive: Any, send: Callable[..., Any]) -> None:
        applied = set[str]()
        _APPLIED.set(applied)

        async def send_named(message: dict[str, Any]) -> None:
            if message["type"] == "http.response.start" and message["status"] == 200:
                message["headers"] = [*message["headers"], *((HEADER, name.encode()) for name in applied)]
            await send(message)

        await self.app(scope, receive, send_named)
