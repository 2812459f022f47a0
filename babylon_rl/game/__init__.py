"""The game: its actions, how it reads a reply, what a prompt shows, and how it pays. No I/O."""
