"""Image folders for classification, read fast. It needs the `vision` extra."""

from shoal.images.dataset import Images, normalise
from shoal.images.folder import Folder

__all__ = ["Folder", "Images", "normalise"]
