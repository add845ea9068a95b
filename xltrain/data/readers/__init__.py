"""Readers get one rank's batches from a user's source. `factory.py` picks the reader that suits each kind of source."""
