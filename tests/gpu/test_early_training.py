from tests.contract.test_early_training import test_the_update_is_the_oracles  # noqa: F401
