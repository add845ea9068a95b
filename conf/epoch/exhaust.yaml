# An epoch is one pass over the data, however long.
name: exhaust
count: false  # Read the data once beforehand, to give a schedule its total.
