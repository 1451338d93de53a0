"""Where arrays live, and what suits and fits the devices."""
