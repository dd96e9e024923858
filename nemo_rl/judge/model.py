"""What the driver holds of a judge that the run serves: everything but its weights."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from nemo_rl.config.schema import Config
from nemo_rl.gateway.chat_format import ChatFormat
from nemo_rl.judge.messages import naming_judge_keys
from nemo_rl.judge.served import ServedJudge
from nemo_rl.protocols import Engine

if TYPE_CHECKING:
    from nemo_rl.models.files import ModelFiles


@dataclass(frozen=True)
class JudgeModel:
    files: "ModelFiles"
    chat_format: ChatFormat

    def served_by(self, engine: Engine, config: Config) -> ServedJudge:
        return ServedJudge(engine, self.chat_format, config.judge, config.grpo.seed)


def load_judge_info(config: Config, needs_weights: bool = True) -> JudgeModel | None:
    """Fetch the judge, if the run serves one, and read its config, tokenizer and template. This blocks for seconds."""
    if not config.judge.is_served:
        return None
    from nemo_rl.models.files import ModelFiles  # It imports torch, which must not hold up the rest of the start.

    model = config.for_judge().policy
    with naming_judge_keys():
        files = ModelFiles(model, needs_weights)
        return JudgeModel(files, ChatFormat(files.tokenizer, files.info, model))
