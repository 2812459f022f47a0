"""From scored trajectories to a LoRA adapter."""
