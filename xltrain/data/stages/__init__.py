"""The stream stages. `_stream.py` chains them; each of the others holds plain generators."""
