"""This package starts and joins Ray, and carries files to its nodes."""

# This variable is set for a Ray that serves one command.
PRIVATE = "TRTFLEET_PRIVATE_RAY"
