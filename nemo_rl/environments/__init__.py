"""Sources of rollouts and rewards."""
