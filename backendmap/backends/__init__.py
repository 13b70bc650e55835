"""The built-in backends. They are reached by dotted path, as a plugin is."""
