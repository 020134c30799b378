"""Devices, what each can do, and the selectors that pick them. Internal."""
