"""Pure geometry: which part of a tensor lies where."""
