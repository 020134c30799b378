"""From YAML or flags to a validated campaign."""
