"""The simulator. `live` is the game, and `episodes` and `recorder` are presets of it."""
