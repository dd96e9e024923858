"""Files and datasets become prompts."""
