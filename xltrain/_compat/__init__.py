"""All that depends on a particular release: other libraries' private names, patches of them, and old stored formats.

No other package uses such a name. `private.py` has the three ways to reach one, and `patches.py` lists every patch.
If a new release drops a name, that costs its feature, with a message that names it, and never changes a result.
"""
