"""From a campaign and an inventory to jobs. Planning touches no device."""
