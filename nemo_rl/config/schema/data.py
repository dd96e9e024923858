"""`data`."""

from nemo_rl.config.schema.base import Section, Text


class Source(Section):
    data_path: str | list[str] | None = None
    """A data file, a folder, a pattern or `hf://datasets/OWNER/NAME/PATH`; or a list of them."""


class RowFormat(Section):
    input_key: Text | None = None
    """The column that holds the prompt; null tries `responses_create_params`, `messages` and `prompt`."""


class Data(Section):
    train: Source = Source()
    validation: Source = Source()
    default: RowFormat = RowFormat()
    shuffle: bool = True
    """Deal each epoch's rows in a seeded random order."""
