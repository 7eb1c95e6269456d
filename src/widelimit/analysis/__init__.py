"""What training does to a wide network."""
