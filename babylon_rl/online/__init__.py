"""Fresh rollouts: where a policy acts, and the bridge to a game that runs elsewhere."""
