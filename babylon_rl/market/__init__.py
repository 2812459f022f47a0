"""The market: its actions and settlement rule, and a simulator with scripted agents."""
