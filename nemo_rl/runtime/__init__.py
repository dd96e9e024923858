"""Where workers run, and how weights travel between them."""
