"""Argument validation, plotting, and the callbacks' base class."""
