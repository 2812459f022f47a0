"""What the markets did: reading the game's tables, storing them and looking them up."""
