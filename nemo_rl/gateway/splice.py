"""Builds a turn's prompt on the ids of the turn before, so that sampled ids are never tokenized again."""

import json
import re
from collections import OrderedDict
from collections.abc import Sequence

from nemo_rl.gateway.constraints import ToolChoice
from nemo_rl.gateway.context import Context, Piece
from nemo_rl.gateway.dialects.base import THINK_CLOSE, THINK_OPEN, Framing
from nemo_rl.gateway.history import Exchange, WrittenPrompt
from nemo_rl.gateway.markers import SEAM
from nemo_rl.gateway.parsing import Reply, parse
from nemo_rl.gateway.probes import Abilities
from nemo_rl.gateway.reader import RawReply, ReplyReader
from nemo_rl.gateway.requests import ChatRequest, InvalidRequestError, Message
from nemo_rl.gateway.tokens import TokenCodec
from nemo_rl.gateway.window import Continued
from nemo_rl.gateway.writer import Conversation, PromptText, PromptWriter

_REMEMBERED_PROMPTS = 100_000
_LONGEST_STOP = 32  # tokens


class Splicer:
    """Extends an earlier turn's ids with what a request adds to that turn."""

    def __init__(
        self,
        codec: TokenCodec,
        writer: PromptWriter,
        reader: ReplyReader,
        framing: Framing,
        abilities: Abilities,
        vocab_size: int,
    ) -> None:
        self._codec = codec
        self._writer = writer
        self._reader = reader
        self._framing = framing
        self._abilities = abilities
        self._vocab_size = vocab_size
        any_stop = "|".join(map(re.escape, codec.stop_texts)) or "(?!)"
        self._stop = re.compile(any_stop)
        # A template may write something between an answer and its stop token, which the model then samples too.
        before_stop, *after_stop = self._stop.split(abilities.answer_ending, maxsplit=1)
        closing_markup = re.escape(before_stop.strip()) if after_stop else ""
        self._turn_end = re.compile(rf"\s*(?:{closing_markup})?\s*({any_stop})")
        self._spliced: OrderedDict[tuple[int, int], None] = OrderedDict()  # the hashes of each prompt's text and ids

    def is_reply(self, request: ChatRequest, index: int, exchange: Exchange) -> bool:
        """Say whether the message at `index` is still the reply that the model wrote in `exchange`."""
        message = request.messages[index]
        if message.role != "assistant":
            return False
        raw = self._reader.read(exchange.reply_ids, exchange.prompt.in_thought)
        return _says(message, self._parse(raw, request))

    def splice(self, exchange: Exchange, earlier_text: str, continued: Continued) -> Context | None:
        """Extend an exchange's prompt by its reply's ids and by what follows that reply in the continued prompt.

        Returns None if the template no longer writes the history as the model saw and wrote it.
        """
        text = continued.prompt.text
        if not text.startswith(earlier_text):
            return None
        head = PromptText(earlier_text, exchange.prompt.in_thought)
        raw = self._reader.read(exchange.reply_ids, head.in_thought)
        try:
            tail = self._text_after_reply(continued, head, raw.cut_off)
        except InvalidRequestError:  # The template took the request itself, and rejects only a stand-in.
            return None
        if tail is None:
            return None
        turn_end = self._turn_end.match(tail)
        rest = tail[turn_end.end() :] if turn_end else tail
        turn = text[len(head.text) : len(text) - len(rest)]
        if not (text.endswith(rest) and self._keeps_thought(raw, turn)):
            return None

        ids = exchange.reply_ids
        written_stop = turn_end[1] if turn_end else None
        if not raw.cut_off and not self._stands_in(ids[-1], written_stop):
            return None
        if raw.cut_off and turn_end:
            ids = ids + self._codec.encode_after("\n", turn_end[0])
        reply = Piece(turn, ids, written_stop if written_stop in self._codec.boundaries else None)
        return exchange.prompt.context.with_piece(reply).with_text(rest, self._codec, written_stop or "\n")

    def splice_carried_ids(self, conversation: Conversation, prompt: PromptText) -> Context | None:
        """Splice on the ids that the last reply itself carries, for a call whose earlier turns are not on record."""
        request = conversation.request
        messages = request.messages
        index = next((i for i in range(len(messages) - 1, 0, -1) if messages[i].generation_token_ids), 0)
        before = messages[index].prompt_token_ids
        sampled = messages[index].generation_token_ids
        if not (index and before and sampled):
            return None
        known = before + sampled
        if min(known) < 0 or max(known) >= self._vocab_size:
            raise InvalidRequestError(f"messages.{index}: a token id is not in the vocabulary")
        try:
            head = self._writer.write(conversation, index)
        except InvalidRequestError:  # The template took the request itself, and rejects only a part.
            return None
        exchange = Exchange(WrittenPrompt(Context((Piece(head.text, before),)), head.in_thought), sampled)
        if not self.is_reply(request, index, exchange):
            return None
        context = self.splice(exchange, head.text, Continued(prompt, conversation, index))
        if context is None or not self._is_same_prompt(head.text, before):
            return None
        self._spliced[_fingerprint(prompt.text, context.ids())] = None
        if len(self._spliced) > _REMEMBERED_PROMPTS:
            self._spliced.popitem(last=False)
        return context

    def splice_text(self, text: str, exchanges: Sequence[Exchange]) -> Context | None:
        """Splice a raw prompt on the latest exchange whose prompt and reply it starts with, or else whose prompt."""
        without_reply = None
        for exchange in reversed(exchanges):
            context = exchange.prompt.context
            earlier_text = context.text()
            if not text.startswith(earlier_text):
                continue
            rest = text[len(earlier_text) :]
            if reply := self._reply_at_start(rest, exchange):
                return context.with_piece(reply).with_text(rest[len(reply.text) :], self._codec, "\n")
            without_reply = without_reply or (context, rest)
        return without_reply[0].running_into(without_reply[1], self._codec) if without_reply else None

    def _reply_at_start(self, text: str, exchange: Exchange) -> Piece | None:
        """Find the reply that `text` starts with. It may lack its stop token or string, which no client is sent."""
        if not text.startswith(exchange.reply_text):
            return None
        for length in range(len(exchange.reply_ids), 0, -1)[:_LONGEST_STOP]:
            ids = exchange.reply_ids[:length]
            if text.startswith(reply := self._codec.decode(ids)):
                return Piece(reply, ids)
        return None

    def _parse(self, raw: RawReply, request: ChatRequest) -> Reply:
        """Parse an earlier reply. It may have called a tool that this request's reply must not."""
        return self._reader.parse(raw, request.model_copy(update={"tool_choice": ToolChoice()}))

    def _text_after_reply(self, continued: Continued, head: PromptText, cut_off: bool) -> str | None:
        request = continued.conversation.request
        from_stop = self._text_from_stop(request, continued.index, head, continued.prompt.text)
        if request.messages[continued.index].tool_calls and self._abilities.results_need_calls:
            return from_stop  # No stand-in for the reply can show it.
        if from_stop and not cut_off:  # A reply that was cut off also needs what stands before the stop token.
            return from_stop
        return self._writer.text_after_reply(continued.conversation, continued.index)

    def _stands_in(self, stop_id: int, written_stop: str | None) -> bool:
        """Say whether the sampled stop token can take the place of the one that the template writes, if any."""
        sampled_stop = self._codec.decode([stop_id])
        if written_stop is None:
            # gpt-oss ends its last turn with a token that its template replaces in the history.
            return not (sampled_stop and sampled_stop in self._abilities.answer_ending)
        # It cannot where the template's also names the next speaker, as GLM's do.
        return written_stop == sampled_stop or written_stop in self._abilities.answer_ending

    def _is_same_prompt(self, text: str, ids: list[int]) -> bool:
        return _fingerprint(text, ids) in self._spliced or self._codec.encode(text) == ids

    def _text_from_stop(self, request: ChatRequest, index: int, head: PromptText, text: str) -> str | None:
        """Give the text from the stop token that ends the reply at `index`, if the prompt shows which that is."""
        stop = self._stop.search(text, len(head.text))
        if stop is None:
            return None
        turn = text[len(head.text) : stop.start()].replace(SEAM, "")
        written = self._parse(RawReply(turn, head.in_thought, cut_off=False), request)
        # Otherwise the first stop token is a later one, and something else would be skipped.
        return text[stop.start() :] if _says(request.messages[index], written) else None

    def _keeps_thought(self, raw: RawReply, turn: str) -> bool:
        """Say whether the template's text for a turn has its thinking. If not, the model must not see it either."""
        thought, closing, _ = self._reader.text(raw).partition(THINK_CLOSE)
        if closing and self._framing.thought_closing not in turn:
            return False
        if not closing and not thought.lstrip().startswith(THINK_OPEN):
            return True
        return thought.rpartition(THINK_OPEN)[2].strip() in turn.replace(SEAM, "")


def _fingerprint(text: str, ids: list[int]) -> tuple[int, int]:
    return hash(text), hash(tuple(ids))


def _says(message: Message, reply: Reply) -> bool:
    """Say whether the message is still the reply. Spacing may differ, and the thinking may stand in the content."""
    given = parse(message.content, {}, None)
    written = parse(reply.content, {}, None)
    given_thought = message.thought or given.reasoning or ""
    written_thought = reply.reasoning or written.reasoning or ""
    given_calls = [(call.function.name, call.function.parsed_arguments) for call in message.tool_calls or ()]
    written_calls = [(call.name, call.arguments) for call in reply.tool_calls]
    return (
        given.content.strip() == written.content.strip()
        and given_thought.strip() == written_thought.strip()
        # As JSON, since to Python true equals 1.
        and json.dumps(given_calls, sort_keys=True) == json.dumps(written_calls, sort_keys=True)
    )
