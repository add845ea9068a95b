"""A small CTC speech recogniser on batches of varying size: `experiment=speech_dynamic`."""
