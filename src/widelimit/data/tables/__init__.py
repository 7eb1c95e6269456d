"""Tables: their files, their columns' types, and their encoding as numbers."""
