"""The stream stages. `stream.py` chains them; each of the others holds plain generators."""
