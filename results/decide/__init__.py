"""Conclusions drawn from rows."""
