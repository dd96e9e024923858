"""`judge`: a frozen model that rewards may ask."""

from pydantic import Field

from nemo_rl.config.schema.base import Count, NonNegative, Positive, Section, Text
from nemo_rl.config.schema.policy import GenerationConfig, PolicyConfig, TokenizerConfig, VllmConfig


class JudgeConfig(Section):
    model_name: str | None = None
    """A Hugging Face id or a folder that the run serves as its judge; with `url`, the model's name there."""
    url: str | None = None
    """A judge that is served elsewhere: the base URL of its OpenAI API, such as `https://HOST/v1`."""
    api_key: Text | None = None
    """That server's key."""
    max_retries: int = Field(5, ge=0)
    """Further attempts at a call that the server answers with 429 or 5xx, or does not answer."""
    timeout_s: Positive = 300.0
    """How long one attempt may take."""
    max_concurrency: Count = 64
    """Calls to that server at once."""
    on_cpu: bool = False
    """Serve the judge from the CPU although the run has GPUs."""
    num_replicas: Count = 1
    """Its engines. They take the last of the GPUs that generate, and stay in memory throughout."""
    max_total_sequence_length: int = Field(4096, ge=2)
    """Its context: prompt plus reply."""
    max_new_tokens: Count | None = None
    """The most tokens in one of its replies; null means whatever the context leaves."""
    temperature: NonNegative = 0.0
    """For a call that names none; 0 is greedy."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    tokenizer: TokenizerConfig = TokenizerConfig()
    vllm_cfg: VllmConfig = VllmConfig()

    @property
    def is_served(self) -> bool:
        """Whether the run serves the judge itself."""
        return bool(self.model_name) and not self.url

    def as_policy(self, policy: PolicyConfig) -> PolicyConfig:
        """Describe a served judge as engines and the gateway want a model described. It takes the policy's engine."""
        generation = GenerationConfig(
            backend="torch" if self.on_cpu else policy.generation.backend,
            num_replicas=self.num_replicas,
            max_new_tokens=self.max_new_tokens,
            vllm_cfg=self.vllm_cfg,
        )
        return PolicyConfig(
            model_name=self.model_name or "",
            precision=None if self.on_cpu else policy.precision,
            trust_remote_code=self.trust_remote_code,
            max_total_sequence_length=self.max_total_sequence_length,
            tokenizer=self.tokenizer,
            generation=generation,
        )
