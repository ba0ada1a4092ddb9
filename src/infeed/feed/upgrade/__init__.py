"""Reading the loader states of earlier releases. Nothing else in `feed` knows of them."""
