"""Measures what a call late in a long conversation costs the driver.

    python tools/gateway_cost.py MODEL [CHAT_TEMPLATE]

Only the model's tokenizer is used: a scripted engine answers at once. The figures are the CPU time of the gateway's
thread, from the first byte of a request to the last of its reply. Each is the median of the last twenty calls.
"""

import asyncio
import random
import statistics
import sys
import time
from dataclasses import dataclass
from http.client import HTTPConnection

import orjson

from nemo_rl.config.schema import PolicyConfig
from nemo_rl.gateway.chat import Chat
from nemo_rl.gateway.chat_format import ChatFormat
from nemo_rl.gateway.endpoint import open_endpoint
from nemo_rl.gateway.server import Gateway
from nemo_rl.gateway.sessions import ROLLOUT_KEY
from nemo_rl.models.files import ModelFiles
from nemo_rl.types import Generation, GenerationRequest, Json, Prompt, Rollout

WORDS = ["the", "of", "river", "stone", "seven", "green", "market", "open", "letter", "north"]
TOOLS: list[Json] = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {}}}]
CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
MEASURED_CALLS = 20


def words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


class ChatClient:
    """Keeps a conversation as a client of chat completions does."""

    route = "/v1/chat/completions"

    def __init__(self, question: str) -> None:
        self.body: Json = {"messages": [{"role": "user", "content": question}], "tools": TOOLS}

    def go_on(self, reply: Json) -> None:
        message = reply["choices"][0]["message"]
        if "tool_calls" in message:
            answer = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": words(30)}
        else:
            answer = {"role": "user", "content": words(50)}
        self.body["messages"] += [message, answer]


class ResponsesClient:
    """Sends every earlier item again, as `openai-agents` does."""

    route = "/v1/responses"

    def __init__(self, question: str) -> None:
        tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
        self.body: Json = {"input": [{"role": "user", "content": question}], "tools": tools}

    def go_on(self, reply: Json) -> None:
        self.body["input"] += [*reply["output"], self._answer(reply["output"][-1])]

    def _answer(self, item: Json) -> Json:
        if item["type"] == "function_call":
            return {"type": "function_call_output", "call_id": item["call_id"], "output": words(30)}
        return {"role": "user", "content": words(50)}


class StoredResponsesClient(ResponsesClient):
    def go_on(self, reply: Json) -> None:
        self.body |= {"previous_response_id": reply["id"], "input": [self._answer(reply["output"][-1])]}


class CompletionsClient:
    route = "/v1/completions"

    def __init__(self, question: str) -> None:
        self.body: Json = {"prompt": question}

    def go_on(self, reply: Json) -> None:
        self.body["prompt"] += f"{reply['choices'][0]['text']}\n{words(30)}\n"


@dataclass(frozen=True)
class Case:
    name: str
    client: type[ChatClient | ResponsesClient | CompletionsClient]
    turns: int
    first_words: int
    calls_tools: bool = True
    as_gym: bool = False


CASES = [
    Case("chat, one long question", ChatClient, turns=60, first_words=24_500),
    Case("chat, 300 turns with tools", ChatClient, turns=300, first_words=1000),
    Case("chat, 300 turns with a user", ChatClient, turns=300, first_words=6000, calls_tools=False),
    Case("responses, 300 turns with tools", ResponsesClient, turns=300, first_words=1000),
    Case("responses, 300 turns with a user", ResponsesClient, turns=300, first_words=6000, calls_tools=False),
    Case("responses, 300 turns by previous_response_id", StoredResponsesClient, turns=300, first_words=1000),
    Case("completions, 300 turns", CompletionsClient, turns=300, first_words=7000),
    Case("Gym, 200 turns with tools", ChatClient, turns=200, first_words=100, as_gym=True),
]


class ScriptedEngine:
    def __init__(self) -> None:
        self.reply: list[int] = []
        self.prompt_length = 0

    async def generate(self, request: GenerationRequest) -> Generation:
        self.prompt_length = len(request.prompt_ids)
        return Generation(self.reply, [-0.5] * len(self.reply))


async def post(connection: HTTPConnection, route: str, key: str, body: bytes) -> tuple[Json, float]:
    """Return the reply, and the milliseconds that it cost this thread. The client has another, as an agent would."""

    def send() -> bytes:
        connection.request("POST", route, body, {"Authorization": f"Bearer {key}"})
        return connection.getresponse().read()

    answering = asyncio.get_running_loop().run_in_executor(None, send)
    start = time.thread_time()
    answer = await answering
    seconds = time.thread_time() - start
    return orjson.loads(answer), seconds * 1000


def parsing_milliseconds(body: bytes) -> float:
    start = time.thread_time()
    orjson.loads(body)
    return (time.thread_time() - start) * 1000


async def measure(case: Case, chat: Chat, engine: ScriptedEngine, url: str, token: str) -> str:
    codec = chat.format.codec
    connection = HTTPConnection(url.removeprefix("http://"))
    client = case.client(words(case.first_words))
    costs = []
    readings = []
    with chat.session(Rollout(Prompt(0, {}, {}), 0, 0), with_key=not case.as_gym) as session:
        for turn in range(case.turns):
            reply = f"<think>\n{words(10)}\n</think>\n\n{CALL if case.calls_tools else words(20)}"
            engine.reply = [*codec.encode(reply), max(codec.stop_ids)]
            body = orjson.dumps(client.body | {"metadata": {ROLLOUT_KEY: session.id}})
            answer, cost = await post(connection, client.route, session.key or token, body)
            if turn >= case.turns - MEASURED_CALLS:
                costs.append(cost)
                readings.append(parsing_milliseconds(body))
            client.go_on(answer)
    connection.close()
    return (
        f"{case.name}: {engine.prompt_length} tokens, {len(body) / 1e6:.2f} MB, {statistics.median(costs):.2f} ms; "
        f"parsing the JSON alone takes {statistics.median(readings):.2f} ms"
    )


async def main(model: str, template: str | None = None) -> None:
    settings = {"model_name": model, "max_total_sequence_length": 4096, "tokenizer": {"chat_template": template}}
    files = ModelFiles(PolicyConfig.model_validate(settings))
    policy = PolicyConfig.model_validate(settings | {"max_total_sequence_length": 65_536})
    engine = ScriptedEngine()
    chat = Chat(engine, ChatFormat(files.tokenizer, files.info, policy), policy, seed=0, max_turns=1000)
    endpoint = open_endpoint(policy.generation.gateway)
    gateway = Gateway(endpoint, chat, policy)
    await gateway.start()
    try:
        for case in CASES:
            print(await measure(case, chat, engine, endpoint.url, endpoint.token))
    finally:
        await gateway.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
