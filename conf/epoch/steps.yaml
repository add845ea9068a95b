# An epoch is a fixed number of steps, and the data continues across epochs.
name: steps
steps: null
