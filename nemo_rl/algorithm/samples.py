"""Weights an update's episodes so that the sum over their tokens is the loss."""

from collections.abc import Iterable, Mapping

from nemo_rl.algorithm.packing import Sample
from nemo_rl.config.schema import LossConfig
from nemo_rl.types import Episode

type GroupIds = Mapping[Episode, int]  # episodes in order, each with the id of its group


def denominator(episodes: Iterable[Episode], loss: LossConfig) -> int:
    """Count what the update's loss is a mean over: its tokens or its episodes. All else is known of one episode."""
    lengths = [episode.num_sampled for episode in episodes if episode.advantage is not None]
    if loss.token_level_loss and not loss.constant_denominator:
        return sum(lengths)
    return sum(length > 0 for length in lengths)


def samples_of(episodes: GroupIds, denominator: int, loss: LossConfig, max_new_tokens: int) -> dict[Episode, Sample]:
    """Return a sample for each episode that has tokens in the loss."""

    def sample(episode: Episode, advantage: float) -> Sample:
        if loss.constant_denominator:
            own_denominator = max_new_tokens
        else:
            own_denominator = 1 if loss.token_level_loss else episode.num_sampled
        weight = 1 / (denominator * own_denominator)
        return Sample(episode.segments, advantage, weight, episode.turn_advantages, episodes[episode])

    return {each: sample(each, each.advantage) for each in episodes if each.advantage is not None and each.num_sampled}
