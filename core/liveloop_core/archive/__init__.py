"""Every example that got feedback, in Parquet files in the store. `archive.py` is the place to start."""
