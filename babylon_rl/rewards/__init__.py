"""From trajectories to groups, rewards and advantages."""
