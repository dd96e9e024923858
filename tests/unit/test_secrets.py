import pytest

from nemo_rl.config.secrets import Redactor, is_secret
from tests.rig.configs import make_children, make_config


@pytest.mark.parametrize(
    "name", ["api_key", "judge_api_key", "apiKey", "HF_TOKEN", "Authorization", "x-api-key", "db_password", "token"]
)
def test_names_of_secrets(name):
    assert is_secret(name)


@pytest.mark.parametrize(
    "name", ["max_new_tokens", "train_mb_tokens", "stop_token_ids", "tokenizer", "eos_token", "input_key", "keep_top_k"]
)
def test_names_that_stay_readable(name):
    assert not is_secret(name)


def test_a_secret_is_masked_at_its_key_in_any_text_and_inside_urls(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "from-the-environment")
    url = "https://me:hunter22@judge.test/v1?model=big&api_key=abc123"
    gym = {"judge": {"api_key": "sk-12345678", "base_url": url, "max_tokens": 9, "note": "uses sk-12345678"}}
    redact = Redactor(make_config({"env.nemo_gym.overrides": gym}))
    assert redact.config()["env"]["nemo_gym"]["overrides"]["judge"] == {
        "api_key": "***",
        "base_url": "https://***@judge.test/v1?model=big&api_key=***",
        "max_tokens": 9,
        "note": "uses ***",
    }
    assert redact("sent sk-12345678 and from-the-environment") == "sent *** and ***"


def test_children_inherit_only_an_allow_list_that_the_user_can_extend(monkeypatch):
    for name in ("HF_HOME", "HF_TOKEN", "AWS_REGION", "MY_KEY", "WANDB_API_KEY"):
        monkeypatch.setenv(name, "x")
    config = make_config({"cluster.pass_env": ["MY_*"]})
    env = make_children(config).env
    assert {"HF_HOME", "MY_KEY", "PATH"} <= env.keys() and not {"HF_TOKEN", "AWS_REGION", "WANDB_API_KEY"} & env.keys()


def test_a_key_is_masked_as_it_is_sent_without_the_newline_of_its_file():
    config = make_config({"judge": {"model_name": "m", "url": "http://127.0.0.1:1/v1", "api_key": "made-up-123456\n"}})
    assert "123456" not in Redactor(config)("Incorrect key: made-up-123456.")
