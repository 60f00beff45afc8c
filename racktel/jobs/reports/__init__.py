"""Jobs as text, CSV, JSON and Parquet, and the filters that choose them."""
