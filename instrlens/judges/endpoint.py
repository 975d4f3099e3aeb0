"""An OpenAI-compatible endpoint as a judge."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

from instrlens.errors import InputError, ModelError, check_count, check_positive, warn
from instrlens.judges.base import MAX_TOKENS, ChatJudge
from instrlens.judges.rubric import opens_with_verdict

_BASE_URL = "base URL, which often ends in /v1"
_ADVICE = {
    400: "Check that it is a chat model, with room for the text and max_tokens more",
    401: "Check the API key",
    403: "Check that the API key may use this model",
    404: f"Check the model's name and the {_BASE_URL}",
    429: "Lower workers, raise retries or check the quota",
}


class Endpoint(ChatJudge):
    """A chat model behind an OpenAI-compatible API. It replies at temperature 0, or warns if the server refuses that.

    Args:
        model: The model's name at the endpoint.
        base_url: By default OPENAI_BASE_URL, else OpenAI's.
        api_key: By default OPENAI_API_KEY. A server of your own may need none.
        timeout: Seconds for each attempt.
        retries: The further attempts that the openai client makes after a time-out, a rate limit or a server error.
        workers: The number of requests in flight.
        max_tokens: The cap on a reply, with its reasoning. Reaching it before a verdict is an error. None sends
            no cap; a reply that the server's own limit cuts off is then unparseable, with a warning.

    Raises:
        InputError: An argument is malformed, there is neither a key nor a base URL, or the extra `openai` is missing.

    Examples:
        >>> il.tune(model, task, judge=il.judges.Endpoint("my-model", base_url="http://localhost:8000/v1"))
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        timeout: float = 60.0,
        retries: int = 3,
        workers: int = 4,
        max_tokens: int | None = MAX_TOKENS,
    ) -> None:
        if not isinstance(model, str) or not model.strip() or "://" in model:
            raise InputError("model must be the name of a model at the endpoint. The URL goes in base_url.")
        check_positive("timeout", timeout)
        check_count("retries", retries, minimum=0)
        check_count("workers", workers)
        self._parameters: dict[str, int] = {"temperature": 0}
        if max_tokens is not None:
            check_count("max_tokens", max_tokens)
            self._parameters["max_tokens"] = int(max_tokens)
        base_url = os.environ.get("OPENAI_BASE_URL") if base_url is None else base_url
        if base_url is not None and not str(base_url).startswith(("http://", "https://")):
            raise InputError("The endpoint's base URL must start with http:// or https://.")
        self._options: dict[str, Any] = {"base_url": base_url, "timeout": timeout, "max_retries": retries}
        self._api_key = api_key  # A key from the environment is not kept, so no pickle holds it.
        self._model = model
        self._workers = workers
        self._max_tokens = max_tokens
        # The host alone: the rest of a URL can hold a password or a key.
        self.name = f"openai:{model}@{self._client.base_url.host}"

    @cached_property
    def _client(self) -> Any:
        try:
            import openai
        except ImportError:
            raise InputError(
                "This judge needs the openai client. Run: pip install 'openai>=1.55.3'"
            ) from None
        key = (self._api_key or os.environ.get("OPENAI_API_KEY", "")).strip()
        if not key and not self._options["base_url"]:
            raise InputError("Set OPENAI_API_KEY, or give the base URL of a server that needs no key.")
        if not (key.isascii() and key.isprintable()):
            raise InputError("The API key holds a line break or a non-ASCII character. Copy it again.")
        try:
            return openai.OpenAI(api_key=key or "no-key", **self._options)
        except Exception:  # the class depends on the client's HTTP library, and its message quotes the URL
            raise InputError("Can't set up the endpoint's client. Check the base URL and its port.") from None

    def _identity(self) -> str | None:
        url = self._client.base_url
        return f"{self.name}:{url.port}{url.path} {self._max_tokens}" if type(self) is Endpoint else None

    def reply(self, prompts: Sequence[str]) -> list[str]:
        with ThreadPoolExecutor(self._workers) as pool:
            replies = list(pool.map(self._ask, prompts))
        if "temperature" not in self._parameters:
            warn(f"The judge {self.name} refuses temperature 0, so it samples and its verdicts can vary.")
        if unfinished := sum(is_cut_off for _, is_cut_off in replies):
            warn(
                f"The server's limit on tokens cut off {unfinished} of {len(replies)} replies of the judge "
                f"{self.name} before a verdict. They count as unparseable."
            )
        return [text for text, _ in replies]

    def _ask(self, prompt: str) -> tuple[str, bool]:
        """The reply, and whether the server's own limit on tokens ended it before its verdict."""
        import openai

        attempts = f"(attempts: {self._client.max_retries + 1})"
        try:
            choice = self._send(prompt).choices[0]
            if choice.finish_reason == "error":
                raise ValueError("The server gave up in the middle of its reply.")
            text = _text(choice.message.content)
        except openai.APITimeoutError:
            problem = f"timed out {attempts}. Raise timeout or lower workers"
        except openai.APIConnectionError:
            problem = f"can't be reached {attempts}. Check the base URL and that the server is running"
        except openai.APIStatusError as error:
            advice = _ADVICE.get(error.status_code, "Try again later")
            problem = f"answered HTTP {error.status_code}. {advice}"
        except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError):
            problem = f"did not answer with a chat completion. Try again, or check the {_BASE_URL}"
        else:
            is_cut_off = choice.finish_reason == "length" and not opens_with_verdict(text)
            if self._max_tokens is None or not is_cut_off:
                return text, is_cut_off
            problem = (
                f"was cut off before its verdict, with max_tokens={self._max_tokens}. "
                "Reasoning counts too: give il.judges.Endpoint a larger max_tokens, or None for no cap"
            )
        # Raised out here, and without the server's words: both can quote the key.
        raise ModelError(f"The judge {self.name} {problem}.")

    def _send(self, prompt: str) -> Any:
        """Make a request, without what the server refuses. Later requests start from what it accepted."""
        import openai

        first = parameters = self._parameters
        while True:
            try:
                response = self._client.chat.completions.create(
                    model=self._model, messages=[{"role": "user", "content": prompt}], **parameters
                )
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                if (changed := _without_refused(parameters, error.body)) is None:
                    raise
                parameters = changed
            else:
                if parameters != first:  # Else this could undo what another thread has learnt.
                    self._parameters = parameters
                return response


def _text(content: object) -> str:
    """Content is a string, null, or a list of parts. Parts of other types, such as reasoning, aren't the reply."""
    if content is None:
        return ""
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "".join(map(_text, content))
    if isinstance(content, dict):
        return _text(content["text"]) if content.get("type", "text") in ("text", "output_text") else ""
    raise TypeError(f"A message's content can't be a {type(content).__name__}.")


def _without_refused(parameters: dict[str, int], error_body: object) -> dict[str, int] | None:
    """The parameters to try after a server has refused a request. None if it objects to none of them."""
    fields = error_body if isinstance(error_body, dict) else {}
    # OpenAI names the parameter in a field. Proxies and other servers name it only in their message.
    named = str(fields.get("param") or fields.get("message") or error_body)
    unsupported = fields.get("code") == "unsupported_parameter" or "max_completion_tokens" in str(error_body)
    changed = dict(parameters)
    if "max_tokens" in changed and "max_tokens" in named and unsupported:
        changed["max_completion_tokens"] = changed.pop("max_tokens")
    elif "temperature" in changed and "temperature" in named.casefold():
        del changed["temperature"]
    else:
        return None
    return changed
