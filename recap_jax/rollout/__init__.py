"""The first half of a step: see the images, sample replies and grade them."""
