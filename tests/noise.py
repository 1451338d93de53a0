import numpy as np
from PIL import Image


def noise(width, height):
    rng = np.random.default_rng([width, height])
    return Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))
