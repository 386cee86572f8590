"""Reading captures of other rigs from files, and fitting a key to them."""
