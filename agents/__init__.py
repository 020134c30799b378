"""The host's side of trtfleet: Ray tasks, worker processes and the cache. Internal."""

__version__ = "0.1.0"
