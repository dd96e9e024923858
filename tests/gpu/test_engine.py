from tests.contract.test_engine import *  # noqa: F403
