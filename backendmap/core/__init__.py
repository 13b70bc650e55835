"""Names: backends, their classes and type checks. Imports no framework."""
