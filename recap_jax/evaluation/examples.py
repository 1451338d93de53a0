"""Picks rows to show before and after, with small copies of their images, so that a report needs no data."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from PIL import Image

from recap_jax.data import images
from recap_jax.data.domains import Domain
from recap_jax.evaluation.store import Prediction

EACH_WAY = 2
THUMBNAIL = (320, 320)
MOST_IMAGES = 3


def most_changed(domain: Domain, before: Sequence[Prediction], after: Sequence[Prediction]) -> list[dict[str, Any]]:
    """The largest gains and losses, or the first row if nothing changed."""
    earlier = {prediction["index"]: prediction for prediction in before}
    pairs = [(earlier[new["index"]], new) for new in after if new["index"] in earlier]
    changes = [(_score(new) - _score(old), old, new) for old, new in pairs]
    gains = sorted((each for each in changes if each[0] > 0), key=lambda each: -each[0])
    losses = sorted((each for each in changes if each[0] < 0), key=lambda each: each[0])
    return [
        {
            "before": old,
            "after": new,
            "images": list(map(_thumbnail, images.decode(domain.row(new["index"]).images[:MOST_IMAGES]))),
        }
        for _, old, new in gains[:EACH_WAY] + losses[:EACH_WAY] or changes[:1]
    ]


def _score(prediction: Prediction) -> float:
    return float("nan") if prediction["score"] is None else prediction["score"]


def _thumbnail(image: Image.Image) -> str:
    image = image.copy()  # it may be the user's own object
    image.thumbnail(THUMBNAIL)
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()
