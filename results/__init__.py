"""Rows, their store, and what can be concluded from them. Internal."""
