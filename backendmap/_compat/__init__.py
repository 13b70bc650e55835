"""What keeps the package working beside other versions, of itself and of torch."""
