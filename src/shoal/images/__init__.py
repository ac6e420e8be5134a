"""Image folders for classification, read fast. It needs Pillow, which the `vision` extra has."""

from shoal.images.dataset import Images, normalise
from shoal.images.folder import Folder

__all__ = ["Folder", "Images", "normalise"]
