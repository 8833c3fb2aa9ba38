"""The decision record: its SQLite store and schema, and recall of stored decisions."""
