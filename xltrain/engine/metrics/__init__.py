"""From what steps return to what is logged: names, sums, the record, the trackers and the timings."""
