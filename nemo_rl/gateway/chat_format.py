"""A model's chat format, proved when it is made: conversations become token ids, and token ids become replies."""

import logging
import zlib
from dataclasses import dataclass
from typing import Any

from nemo_rl.config.schema import PolicyConfig
from nemo_rl.gateway.context import Context, Piece
from nemo_rl.gateway.dialects import CALL_FORMATS
from nemo_rl.gateway.dialects.base import COMMON_MARKUP, Dialect
from nemo_rl.gateway.grammars import GrammarWriter
from nemo_rl.gateway.history import Exchange, History, Lookup, WrittenPrompt
from nemo_rl.gateway.markers import SEAM, MarkerEscaper
from nemo_rl.gateway.probes import Abilities, Prober, find_abilities, find_conventions
from nemo_rl.gateway.proof import prove_dialect
from nemo_rl.gateway.reader import ReplyReader
from nemo_rl.gateway.requests import ChatRequest, InvalidRequestError
from nemo_rl.gateway.splice import Splicer
from nemo_rl.gateway.template import Template
from nemo_rl.gateway.tokens import TokenCodec
from nemo_rl.gateway.window import WindowWriter
from nemo_rl.gateway.writer import PromptText, PromptWriter
from nemo_rl.models.vocabulary import Vocabulary
from nemo_rl.types import ModelInfo

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]
    written: WrittenPrompt
    exchanges: list[Exchange]  # where in the rollout's history a reply to it belongs

    @property
    def in_thought(self) -> bool:
        return self.written.in_thought


class ChatFormat:
    """Encodes a model's prompts, and has the reader for its replies."""

    def __init__(self, tokenizer: Any, model: ModelInfo, policy: PolicyConfig) -> None:
        self.template = Template(tokenizer, policy.tokenizer)
        self.codec = TokenCodec(tokenizer, model.stop_token_ids, policy.max_total_sequence_length)
        self.prober = Prober(self.template, find_conventions(self.template))
        self.abilities = find_abilities(self.prober)
        self.proof = prove_dialect(self.prober, self.abilities, self.codec, policy.generation.tool_parser)
        if self.proof.text_doubt:
            log.warning(self.proof.text_doubt)

        dialect = self.proof.dialect
        if policy.tokenizer.split_special_tokens and not self.abilities.passes_through:
            escaper = _turn_marker_escaper(self.codec, self.abilities, dialect)
        else:
            escaper = MarkerEscaper([], {})
        self.reader = ReplyReader(
            self.codec,
            dialect,
            parse_reasoning=policy.generation.parse_reasoning,
            one_call_only=self.abilities.one_call_only,
        )
        self.writer = PromptWriter(self.template, self.prober.conventions, self.abilities, self.proof, escaper)
        self._splicer = Splicer(self.codec, self.writer, self.reader, dialect.framing, self.abilities, model.vocab_size)
        self._window_writer = WindowWriter(self.writer)
        self.grammars = GrammarWriter(
            Vocabulary(tokenizer, model.vocab_size, model.stop_token_ids),
            self.codec,
            dialect,
            # Thinking that stays in the content would make it something other than JSON.
            thinks=policy.generation.parse_reasoning and dialect.framing.thought_closing in self.template.source,
            one_call_only=self.abilities.one_call_only,
        )
        self._vocab_size = model.vocab_size
        self._bos_ids = [tokenizer.bos_token_id] if self.template.adds_bos else []
        self._last_begun: tuple[ChatRequest, WrittenPrompt] | None = None

    def prompt(self, request: ChatRequest, history: History | None = None) -> EncodedPrompt:
        """Encode the request's prompt. Where it continues an earlier turn, that turn's own ids are used."""
        found = (history or History()).look_up(request.messages)
        written = self._continue(request, found) if found.earlier else self._begin(request)
        return EncodedPrompt(written.context.ids(), written, found.here)

    def prompt_ids(self, request: ChatRequest) -> list[int]:
        return self.prompt(request).ids

    def raw_prompt(self, prompt: str | list[int], history: History) -> EncodedPrompt:
        """Encode a text that no template is to see. Ids are taken as they are."""
        if isinstance(prompt, str):
            self.codec.check_length(prompt)
            context = self._splicer.splice_text(prompt, history.of_raw_prompts)
            context = context or Context((Piece(prompt, self.raw_ids(prompt, bos=True)),))
            return EncodedPrompt(
                context.ids(), WrittenPrompt(context, checksum=_checksum(prompt)), history.of_raw_prompts
            )
        if prompt and (min(prompt) < 0 or max(prompt) >= self._vocab_size):
            raise InvalidRequestError("prompt: a token id is not in the vocabulary")
        written = WrittenPrompt(Context((Piece("", prompt),)), checksum=hash(tuple(prompt)))
        return EncodedPrompt(prompt, written, exchanges=[])

    def raw_ids(self, text: str, bos: bool) -> list[int]:
        """Encode text that no template has seen. With `bos`, it gets the one BOS that the tokenizer would give it."""
        self.codec.check_length(text)
        ids = self.codec.encode(text)
        return self._bos_ids + ids if bos and ids[:1] != self._bos_ids else ids

    def require_readable_calls(self, request: ChatRequest) -> None:
        """Refuse a request that waits for tool calls, if the template shows tools but no dialect reads its calls."""
        if self.proof.tool_parser is None and self.abilities.lists_tools and request.callable_tools:
            raise InvalidRequestError(
                "tools cannot be called, since no known format reads a tool call as the chat template writes it; "
                f"set policy.generation.tool_parser to one of {', '.join(sorted(CALL_FORMATS))}, "
                "or policy.tokenizer.chat_template to examples/templates/chatml_tools.jinja"
            )

    def _begin(self, request: ChatRequest) -> WrittenPrompt:
        """The samples of a group may bring the very same request."""
        if not self._last_begun or self._last_begun[0] is not request:
            self._last_begun = (request, self._write_whole(request))
        return self._last_begun[1]

    def _write_whole(self, request: ChatRequest) -> WrittenPrompt:
        conversation = self.writer.prepare(request)
        prompt = self.writer.write(conversation, len(request.messages))
        self.codec.check_length(prompt.text)
        context = self._splicer.splice_carried_ids(conversation, prompt)
        return _written(request, prompt, context or Context().with_text(prompt.text, self.codec, lead=None))

    def _continue(self, request: ChatRequest, found: Lookup) -> WrittenPrompt:
        index = found.earlier_count
        answered = self._exchange_answered(request, found)
        if answered and index == len(request.messages) - 1 and request.messages[index].is_prefill:
            if request.add_generation_prompt or answered.reply_ids[-1] in self.codec.stop_ids:
                request = request.model_copy(update={"add_generation_prompt": True})  # The model had finished it.
            else:
                answered = None
        earlier = (answered or found.earlier[-1]).prompt
        earlier_text = earlier.context.text()
        continued = self._window_writer.write(request, earlier, earlier_text, index)
        text = continued.prompt.text
        self.codec.check_length(text)
        context = self._splicer.splice(answered, earlier_text, continued) if answered else None
        context = context or earlier.context.rewritten(earlier_text, text, self.codec)
        return _written(request, continued.prompt, context)

    def _exchange_answered(self, request: ChatRequest, found: Lookup) -> Exchange | None:
        """Find the earlier call whose reply the request repeats. Replies with one text may differ in their ids."""
        index = found.earlier_count
        carried = request.messages[index].generation_token_ids
        candidates = [each for each in found.earlier if each.reply_ids == carried] or found.earlier
        return next((each for each in reversed(candidates) if self._splicer.is_reply(request, index, each)), None)


def _written(request: ChatRequest, prompt: PromptText, context: Context) -> WrittenPrompt:
    opens_reply = bool(request.add_generation_prompt)
    return WrittenPrompt(context, prompt.in_thought, opens_reply, request.chat_template_kwargs, _checksum(prompt.text))


def _checksum(text: str) -> int:
    return zlib.crc32(text.replace(SEAM, "").encode())  # The seam differs from run to run.


def _turn_marker_escaper(codec: TokenCodec, abilities: Abilities, dialect: Dialect) -> MarkerEscaper:
    """Choose the tokens that a message cannot type: the special ones, and any that the template frames turns with."""
    # DeepSeek's role tokens are not special. Other added tokens that are not special are words or white space.
    tags = {token for token in codec.added_tokens if token.startswith(("<", "["))}
    turn_markers = {tag for tag in tags if tag in abilities.chat_sample} | (tags & set(codec.stop_texts))
    result_markers = {tag for tag in tags if tag in abilities.result_sample} - dialect.markup - turn_markers
    markers = (codec.special_tokens.keys() | turn_markers | result_markers) - COMMON_MARKUP
    # Data sets write calls into the assistant's content, and results into the user's, as Qwen's templates expect.
    typed_results = result_markers - codec.special_tokens.keys()
    allowed = dict.fromkeys(("system", "developer", "user"), typed_results)
    return MarkerEscaper(markers, allowed | {"assistant": set(dialect.markup - turn_markers)})
