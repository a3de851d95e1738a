"""Label sheets: parsing, class inference, and matching of rows to files. Never imports TensorFlow."""
