"""A version's life from batch to deployment, and what to do next for an archetype."""
