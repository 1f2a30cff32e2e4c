"""The GOD optimizer and its rules."""
