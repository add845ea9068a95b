"""The code that the files under conf/ name in their `_target_`."""
