"""The subcommands beside `train`."""
