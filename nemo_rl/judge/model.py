"""What the driver holds of a judge that the run serves: everything but its weights."""

from dataclasses import dataclass

from nemo_rl.config.schema import Config
from nemo_rl.gateway.chat_format import ChatFormat
from nemo_rl.judge.messages import naming_judge_keys
from nemo_rl.types import ModelInfo


@dataclass(frozen=True)
class JudgeModel:
    info: ModelInfo
    chat_format: ChatFormat


def load_judge_info(config: Config) -> JudgeModel | None:
    """Fetch the judge, if the run serves one, and read its config, tokenizer and template. This blocks for seconds."""
    if not config.judge.is_served:
        return None
    from nemo_rl.models.files import ModelFiles  # It imports torch, which must not hold up the rest of the start.

    model = config.for_judge().policy
    with naming_judge_keys():
        files = ModelFiles(model)
        return JudgeModel(files.info, ChatFormat(files.tokenizer, files.info, model))
