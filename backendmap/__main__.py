"""`python -m backendmap`."""

from backendmap.cli import app

if __name__ == "__main__":
    app(prog_name="backendmap")
