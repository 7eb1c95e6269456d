"""What a network is: layers, activations, presets, and the checked plan they lower to."""
