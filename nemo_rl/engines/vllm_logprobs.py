"""Collects a reply's logprobs a burst at a time. vLLM's front end would spend over 2 µs of Python on each token."""

from vllm.logprobs import FlatLogprobs
from vllm.v1.engine import output_processor
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.outputs import LogprobsLists


class _SampledLogprobs(LogprobsProcessor):
    """Of a request's `FlatLogprobs`, only `token_ids` and `logprobs` are filled, and only for the sampled tokens."""

    logprobs: FlatLogprobs

    def _update_sample_logprobs(self, logprobs_lists: LogprobsLists) -> None:
        self.logprobs.token_ids += logprobs_lists.logprob_token_ids[:, 0].tolist()
        self.logprobs.logprobs += logprobs_lists.logprobs[:, 0].tolist()


def collect_only_sampled_logprobs() -> None:
    """This holds for all of the process's later requests."""
    output_processor.LogprobsProcessor = _SampledLogprobs
