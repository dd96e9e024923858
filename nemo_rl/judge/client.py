"""What a function with a `judge` parameter gets. This runs beside the user's code."""

import ssl
from collections.abc import Mapping
from functools import cache
from typing import Any

_tls = cache(ssl.create_default_context)  # Each client would take 20 ms to make its own.


def judge_client(access: Mapping[str, str], is_async: bool) -> Any:
    """Make an `openai` client for one call of a function, from the `base_url` and `api_key` in `access`."""
    import openai  # It takes a second, which only those who ask a judge should pay.

    options: dict[str, Any] = {
        **access,
        "timeout": None,  # The function has a time limit.
        "max_retries": 0,  # The gateway has tried again already.
        "default_headers": {"Connection": "close"},  # So the client holds nothing, and need not be closed.
    }
    if is_async:
        http = openai.DefaultAsyncHttpxClient(verify=_tls(), trust_env=False)
        return openai.AsyncOpenAI(http_client=http, **options)
    return openai.OpenAI(http_client=openai.DefaultHttpxClient(verify=_tls(), trust_env=False), **options)
