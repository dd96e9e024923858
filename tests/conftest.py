import os

import pytest
from hypothesis import settings

from tests.rig.models import make_model

os.environ.setdefault("WANDB_MODE", "offline")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("tiny"))
