"""The schema of a run, and how files and overrides compose into one."""
