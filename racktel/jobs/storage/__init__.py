"""The job store's database: its schema, its writers and its queries."""
