"""What a run gains and loses on held-out sets."""
