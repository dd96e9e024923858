from tests.contract.test_policy import *  # noqa: F403
