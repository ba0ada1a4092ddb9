"""Files and datasets in, sizes and columns out."""
