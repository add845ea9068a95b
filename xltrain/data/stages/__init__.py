"""The stream stages. `_stream.py` chains them, and `_stage.py` says how a chain finds its place again."""
