"""OpenAI chat completions in front of any engine."""
