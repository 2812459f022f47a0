"""The simulator: worlds drawn from a seed, scripted agents, and their logs."""
