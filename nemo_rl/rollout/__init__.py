"""From prompts to scored groups of episodes."""
