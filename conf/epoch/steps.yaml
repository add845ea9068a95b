# An epoch is a fixed number of steps, and the data carries on across epochs.
name: steps
steps: null
