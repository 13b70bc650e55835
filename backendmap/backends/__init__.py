"""The built-in backends, which are loaded by dotted path, as plugins are."""
