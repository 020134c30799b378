"""Work out what to buy or rent to serve a load. docs/buying.md has the rules.

Rows become `configurations`, `sizing` counts the units that each needs, by a measured `capacity`
or a `simulation`, `answer` prices and ranks them, and `records`, `caveats` and `views` present
the result.
"""
