"""A frozen model that rewards may ask: served by the run or elsewhere, and always reached through the gateway."""
