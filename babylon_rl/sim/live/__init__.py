"""A simulator of the live game: its tables, its pools, its ticks and its prompts.

Start at `play.play`, which takes `options.LiveOptions` and returns the rows and the truth.
"""
