"""An engine that says what it is told to, behind the real gateway."""

import zlib
from collections import deque
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import openai

from nemo_rl.gateway.chat import Chat
from nemo_rl.gateway.chat_format import ChatFormat
from nemo_rl.gateway.endpoint import open_endpoint
from nemo_rl.gateway.judging import JudgeKeys
from nemo_rl.gateway.server import Gateway
from nemo_rl.judge.served import ServedJudge
from nemo_rl.types import Generation, ModelInfo, Prompt, Rollout, Turn
from tests.rig.configs import make_config
from tests.rig.models import VOCAB_ROWS, make_tokenizer

PLAIN = make_tokenizer()
STOP = PLAIN.eos_token_id
ANY_TOKEN = zlib.compress(b"\xff" * 64)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"properties": {"x": {"type": "integer"}}}}}]


def template(name):
    return (Path(__file__).parent / "templates" / f"{name}.jinja").read_text()


def spell(text, stop=True):
    """One id for each byte, which is not how the tokenizer would write "ab"."""
    return [token for char in text for token in PLAIN.encode(char)] + [STOP] * stop


def user(content):
    return {"role": "user", "content": content}


class ScriptedEngine:
    """No two tokens get the same logprob, so a logprob identifies its token wherever it ends up."""

    def __init__(self):
        self.script, self.requests, self.turns = deque(), [], []
        self._sampled = 0

    async def gate(self):
        """Replace this to hold or to fail a request."""

    async def generate(self, request):
        self.requests.append(request)
        await self.gate()
        ids = (self.script.popleft() if self.script else spell("ok"))[: request.max_tokens]
        logprobs = [-(self._sampled + n + 1) / 1024 for n in range(len(ids))]
        generation = Generation(ids, logprobs, masks=[ANY_TOKEN] * len(ids) if request.grammar else [])
        self._sampled += len(ids)
        self.turns.append(Turn(list(request.prompt_ids), generation))
        return generation


class Served:
    def __init__(self, engine, chat, gateway, server, http, judge_keys):
        self.engine = engine
        self.chat = chat
        self.gateway = gateway  # its endpoint
        self.server = server
        self.http = http
        self.judge_keys = judge_keys

    async def post(self, body, path="/v1/chat/completions"):
        async with self.http.post(path, **{"data" if isinstance(body, bytes) else "json": body}) as response:
            return response.status, await response.json()

    async def say(self, ids, messages, **options):
        """The choice that comes back when the engine samples `ids`."""
        self.engine.script.append(ids)
        status, body = await self.post({"messages": messages, **options})
        assert status == 200, body
        return body["choices"][0]


def scripted_judge(**settings):
    """A served judge, and its engine."""
    config = make_config({"judge": {"model_name": "tiny", **settings}})
    model = ModelInfo("", "", "llama", VOCAB_ROWS, (STOP,), {}, None, (), 0, 0, 0)
    engine = ScriptedEngine()
    chat_format = ChatFormat(make_tokenizer(), model, config.for_judge().policy)
    return ServedJudge(engine, chat_format, config.judge, seed=0), engine


@asynccontextmanager
async def serve(settings=None, tokenizer=None, stop_ids=None, rows=VOCAB_ROWS, judge=None):
    config = make_config({"policy.model_name": "tiny", "policy.max_total_sequence_length": 4096}, settings or {})
    tokenizer = tokenizer or make_tokenizer()
    model = ModelInfo("", "", "llama", rows, stop_ids or (tokenizer.eos_token_id,), {}, None, (), 0, 0, 0)
    engine = ScriptedEngine()
    chat_format = ChatFormat(tokenizer, model, config.policy)
    chat = Chat(engine, chat_format, config.policy, seed=config.grpo.seed, max_turns=config.grpo.max_rollout_turns)
    endpoint = open_endpoint(config.policy.generation.gateway)
    judge_keys = JudgeKeys(endpoint.url)
    gateway = Gateway(endpoint, chat, config.policy, judge, judge_keys)
    try:
        await gateway.start()
        headers = {"Authorization": f"Bearer {endpoint.token}"}
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(endpoint.url, headers=headers, connector=connector) as http:
            yield Served(engine, chat, endpoint, gateway, http, judge_keys)
    finally:
        await gateway.close()
        endpoint.close()


@asynccontextmanager
async def rollout_client(served, seed=0):
    """A client with a rollout's own key. Its `session` is that rollout's."""
    with served.chat.session(Rollout(Prompt(0, {}, {}), group=0, seed=seed), with_key=True) as session:
        async with openai.AsyncOpenAI(
            base_url=f"{served.gateway.url}/v1",
            api_key=session.key,
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
            _strict_response_validation=True,
        ) as client:
            client.session = session
            yield client
