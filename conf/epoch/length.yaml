# An epoch is as many batches as the data's length says.
name: length
