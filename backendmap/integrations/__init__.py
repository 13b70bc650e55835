"""What backendmap knows of other libraries. Lower layers reach it through ``Integration``."""
