"""From planned jobs to stored rows."""
