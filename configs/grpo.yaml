# The plain base: torch back ends, a Python reward, and every key at the default that docs/config.md gives.
defaults:
  - env: python
  - _self_
