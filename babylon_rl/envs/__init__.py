"""Environments: a prompt, the actions that it allows, and what any reply to it earns."""
